//! Chooses the schema whose tables a client uses, once and for its whole life.

use crate::base::error::{Error, ErrorKind, Result};
use crate::store::sql::address::Address;
use crate::store::sql::connection::Connection;
use crate::store::sql::dialect::{LOCK_WAIT, joined};
use crate::store::sql::failure::to_error;

use crate::sql::fault::Fault;
use crate::sql::schemas::{holding, identifier, marking};
use crate::sql::store_tables::{self, FORMAT};
use crate::sql::transaction_tables::{self, CREATION_LOCK};

const TABLES: [&str; 4] =
    ["fencepost_tickets", "fencepost_counters", "fencepost_records", "fencepost_format"];
const TRANSACTION_TABLES: [&str; 3] = ["fencepost_row_locks", "fencepost_fences", "fencepost_once"];

/// What the URL says of the schema.
pub(super) enum Wanted {
    /// The one set that the database has.
    Unsaid,
    /// The first set on the search path in its `options`.
    ByPath,
    Named(String),
}

impl Wanted {
    pub(super) fn by(address: &Address) -> Result<Self> {
        let options = address.get("options").unwrap_or_default().to_ascii_lowercase();
        match address.get("schema") {
            Some("") => Err(Error::invalid("option schema in the store URL is empty")),
            Some(name) => Ok(Self::Named(name.to_owned())),
            None if options.replace('-', "_").contains("search_path=") => Ok(Self::ByPath),
            None => Ok(Self::Unsaid),
        }
    }

    fn set_path(&self) -> String {
        match self {
            Self::Named(name) => format!("SET LOCAL search_path = {};", identifier(name)),
            Self::Unsaid | Self::ByPath => "SET LOCAL search_path TO DEFAULT;".to_owned(),
        }
    }

    fn missing(&self) -> Error {
        let schema = match self {
            Self::Named(name) => format!("schema {name:?}"),
            Self::Unsaid | Self::ByPath => "each schema on the search path".to_owned(),
        };
        refusal(format!(
            "{schema} is missing or closed to this role: create it, and grant USAGE on it"
        ))
    }
}

/// A statement after which the tables' names mean those in `schema`, until the transaction ends.
pub(super) fn enter(schema: &str) -> String {
    // Unless it is named, the schema of temporary tables comes first.
    format!("SET LOCAL search_path = {}, pg_temp;", identifier(schema))
}

/// The schema that has the tables, or `None` if they can still be made.
pub(super) async fn find(
    connection: &mut dyn Connection,
    wanted: &Wanted,
) -> Result<Option<String>> {
    Ok(Schemas::read(connection, wanted).await?.choose(wanted)?.map(str::to_owned))
}

/// Makes the tables in the schema that was `chosen`, or else in the first on the path. Another
/// client may be quicker, in another schema, so the choice is left to the next [`find`].
pub(super) async fn create(
    connection: &mut dyn Connection,
    wanted: &Wanted,
    chosen: Option<&String>,
) -> Result<()> {
    let path = Schemas::read(connection, wanted).await?.path;
    let schema = chosen.or(path.first()).ok_or_else(|| wanted.missing())?;
    match connection.run(creation(schema, wanted)).await {
        Ok(_) => Ok(()),
        Err(error) if Fault::of(&error) == Fault::LockTimeout => Err(Error::unreachable(
            "another transaction is creating fencepost's tables: call transaction::create_tables \
             at start-up",
        )
        .caused_by(error)),
        Err(error) => Err(to_error(error)),
    }
}

/// Makes whichever tables are missing, but never a second set unasked.
///
/// Even `CREATE INDEX IF NOT EXISTS` locks its table, so it could deadlock with a client that has
/// begun to work. Those who lost the race therefore skip the statements.
fn creation(schema: &str, wanted: &Wanted) -> String {
    let sets = holding(&TABLES);
    let beside_another = match wanted {
        Wanted::Unsaid => "RETURN;".to_owned(),
        _ => store_tables::POSTGRES.to_owned() + &marking("fencepost_format"),
    };
    let lacks = TABLES.map(|table| format!("to_regclass('{table}') IS NULL"));
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;SET LOCAL client_min_messages = warning;\
         SET LOCAL lock_timeout = {};{}\
         SELECT pg_advisory_xact_lock({CREATION_LOCK});\
         DO $$ BEGIN \
         IF (SELECT bool_and(nspname <> current_schema()) FROM ({sets}) AS sets) \
         THEN {beside_another} ELSIF {} THEN {} END IF;\
         IF NOT EXISTS ({}) THEN {} END IF;\
         INSERT INTO fencepost_format (version) VALUES ({FORMAT}) ON CONFLICT DO NOTHING;\
         END $$;COMMIT;",
        LOCK_WAIT.as_millis(),
        enter(schema),
        lacks.join(" OR "),
        store_tables::POSTGRES,
        holding(&TRANSACTION_TABLES),
        transaction_tables::POSTGRES,
    )
}

#[derive(Default)]
struct Schemas {
    /// The schemas to look in, in order.
    path: Vec<String>,
    /// Those that have a set of tables, and whether it is an extra one.
    sets: Vec<(String, bool)>,
}

impl Schemas {
    /// The session's own path may have leaked from another client, or be the one that a pooler
    /// sets for all. So it counts, but only after the role's.
    async fn read(connection: &mut dyn Connection, wanted: &Wanted) -> Result<Self> {
        const ROLES_PATH: i64 = 0;
        const SESSIONS_PATH: i64 = 1;
        let path = |tag| format!("SELECT {tag}, unnest(current_schemas(false))::text;");
        let sessions = matches!(wanted, Wanted::Unsaid).then(|| path(SESSIONS_PATH));
        let paths = sessions.unwrap_or_default() + &wanted.set_path() + &path(ROLES_PATH);
        let sets = holding(&TABLES);
        let script =
            format!("{paths}SELECT 2, nspname, is_extra::int FROM ({sets}) AS sets ORDER BY 2;");
        let (mut schemas, mut sessions) = (Self::default(), Vec::new());
        for row in connection.run(script).await.map_err(to_error)? {
            match row.int(0)? {
                ROLES_PATH => schemas.path.push(row.text(1)?),
                SESSIONS_PATH => sessions.push(row.text(1)?),
                _ => schemas.sets.push((row.text(1)?, row.int(2)? != 0)),
            }
        }
        schemas.path.extend(sessions);
        Ok(schemas)
    }

    /// `None` if the tables have to be made. A set that is off the path is never used unasked,
    /// since whoever owns it could have our statements run code of theirs.
    fn choose(&self, wanted: &Wanted) -> Result<Option<&str>> {
        let has_set = |schema: &&str| self.sets.iter().any(|(name, _)| name == schema);
        let found = self.path.iter().map(String::as_str).find(has_set);
        let if_any_path =
            |found| if self.path.is_empty() { Err(wanted.missing()) } else { Ok(found) };
        if !matches!(wanted, Wanted::Unsaid) {
            return if_any_path(found);
        }
        let all_extra = self.sets.iter().all(|(_, is_extra)| *is_extra);
        let rivals = self
            .sets
            .iter()
            .filter(|(name, is_extra)| all_extra || !is_extra || found == Some(name));
        match rivals.map(|(name, _)| name).collect::<Vec<_>>()[..] {
            [] => if_any_path(None),
            [_] if found.is_some() => Ok(found),
            [only] => Err(refusal(format!(
                "this database has fencepost's tables in schema {only:?}, which is closed to this \
                 role or not on its search path, and a second set would not exclude the first: \
                 add schema={only} to the store URL, and grant the role USAGE on that schema"
            ))),
            ref several => Err(refusal(format!(
                "this database has fencepost's tables in several schemas ({}), and locks in one \
                 do not exclude those in another: add the same schema=NAME to the store URL of \
                 all clients that share locks, or drop the tables that are not wanted",
                joined(several.iter().map(|name| format!("{name:?}")), ", "),
            ))),
        }
    }
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Refused, message)
}
