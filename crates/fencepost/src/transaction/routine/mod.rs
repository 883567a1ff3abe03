//! The database routine `fencepost_fence`, put together from the statements of `fence` itself.

use super::upsert::{Purpose, Upsert, mysql};
use super::{abandon, engine, floor, schemas};
use crate::sql::dialect::SqlDialect;
use crate::sql::transaction_tables::{CREATION_LOCK, FENCES};

/// One statement, which does nothing if the routine is there or the role may not create it.
pub(super) fn postgres() -> String {
    let fence = Upsert::fence(SqlDialect::Postgres, "the_name", "the_issuer", "the_token");
    fill(
        include_str!("postgres.sql"),
        &[
            ("SCHEMA_OF_TABLES", schemas::OURS),
            ("CREATION_LOCK", &CREATION_LOCK.to_string()),
            ("CHECK_SCHEMA", &schemas::check_in_function()),
            ("WRITE", &fence.on_conflict()),
            ("PRUNED", floor::CAUSE),
        ],
    )
}

/// Two statements, since a procedure there has no optional argument.
pub(super) fn mysql() -> [String; 2] {
    const CREATE: &str = "CREATE PROCEDURE /*M! IF NOT EXISTS */ /*!80029 IF NOT EXISTS */";
    // Only a session's variables reach a statement that is prepared.
    let [name, issuer, token] = ["@fencepost_name", "@fencepost_issuer", "@fencepost_token"];
    let fence = Upsert::fence(SqlDialect::MySql, name, issuer, token);
    let mut comparison = Vec::new();
    if let Purpose::Fence { counter } = &fence.purpose {
        comparison.extend([&fence, counter].map(mysql::locking));
        for row in [counter, &fence] {
            let ([latest, _], [_, seen]) =
                (mysql::versions(row, "INTO latest"), mysql::versions(row, "INTO seen"));
            comparison.extend([latest, seen, "SET is_stale = is_stale OR latest <> seen".into()]);
        }
        comparison.push(mysql::writing(counter));
    }
    let named = fill(
        include_str!("mysql.sql"),
        &[
            ("CREATE", CREATE),
            ("ABANDON", &abandon::MYSQL.join("; ")),
            ("LOCK", &mysql::locking(&fence)),
            ("COMPARE", &comparison.join(";\n    ")),
            ("WRITE", &mysql::writing(&fence)),
            ("OTHER_ENGINE", &engine::unless_innodb(FENCES)),
            ("PROOF", &fence.in_our_format(&fence.proof)),
        ],
    );
    let plain = format!(
        "{CREATE} fencepost_fence(stamp TEXT CHARACTER SET utf8mb4)\n\
         SQL SECURITY INVOKER CALL fencepost_fence_named(stamp, NULL)"
    );
    [named, plain]
}

/// The same as a script that both a driver and the `mysql` client can run.
///
/// The client would cut the procedure at its first `;`, and a server does not know `DELIMITER`.
/// So it stands between two comments that every server skips, and in which the client sees quotes.
pub(super) fn mysql_script() -> String {
    const QUOTE: &str = "/*!999999 ` */";
    let [named, plain] = mysql();
    format!(
        "-- The routine fencepost_fence. The two odd comments keep the mysql client from cutting it.\n\
         {QUOTE}\n{named}\n{QUOTE};\n{plain};\n"
    )
}

fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let put = |text: String, (key, value): &(&str, &str)| text.replace(&format!("<{key}>"), value);
    values.iter().fold(template.trim_end().to_owned(), put)
}
