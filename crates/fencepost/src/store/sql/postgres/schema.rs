//! Chooses the schema whose tables a client uses, once and for its whole life.

use crate::base::error::{Error, ErrorKind, Result};
use crate::store::sql::address::Address;
use crate::store::sql::connection::Link;
use crate::store::sql::dialect::joined;
use crate::store::sql::failure::to_error;
use crate::store::sql::lazy::without_tables;
use crate::store::sql::schemas::{holding, identifier, marking};
use crate::store::sql::tables::{self, FORMAT};
use crate::transaction::schema::{self, CREATION_LOCK};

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
}

/// A statement after which the tables' names mean those in `schema`, until the transaction ends.
pub(super) fn enter(schema: &str) -> String {
    // Unless it is named, the schema of temporary tables comes first.
    format!("SET LOCAL search_path = {}, pg_temp;", identifier(schema))
}

/// Finds the tables, or makes them.
pub(super) async fn settle(link: &mut dyn Link, wanted: &Wanted) -> Result<String> {
    let mut survey = Survey::take(link, wanted).await?;
    if let (None, Some(first)) = (survey.choose(wanted)?, survey.path.first()) {
        link.run(creation(first, wanted)).await.map_err(|error| without_tables(&error))?;
        // Another client may have been quicker, in another schema.
        survey = Survey::take(link, wanted).await?;
    }
    survey.choose(wanted)?.map(str::to_owned).ok_or_else(|| {
        let schema = match wanted {
            Wanted::Named(name) => format!("schema {name:?}"),
            _ => "each schema on the search path".to_owned(),
        };
        refusal(format!(
            "{schema} is missing or closed to this role: create it, and grant USAGE on it"
        ))
    })
}

/// Makes whichever tables are missing, but never a second set unasked.
///
/// Even `CREATE INDEX IF NOT EXISTS` locks its table, so it could deadlock with a client that has
/// begun to work. Those who lost the race therefore skip the statements.
pub(super) fn creation(schema: &str, wanted: &Wanted) -> String {
    let sets = holding(&TABLES);
    let beside_another = match wanted {
        Wanted::Unsaid => "RETURN;".to_owned(),
        _ => tables::POSTGRES.to_owned() + &marking("fencepost_format"),
    };
    let lacks = TABLES.map(|table| format!("to_regclass('{table}') IS NULL"));
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;SET LOCAL client_min_messages = warning;{}\
         SELECT pg_advisory_xact_lock({CREATION_LOCK});\
         DO $$ BEGIN \
         IF (SELECT bool_and(nspname <> current_schema()) FROM ({sets}) AS sets) \
         THEN {beside_another} ELSIF {} THEN {} END IF;\
         IF NOT EXISTS ({}) THEN {} END IF;\
         INSERT INTO fencepost_format (version) VALUES ({FORMAT}) ON CONFLICT DO NOTHING;\
         END $$;COMMIT;",
        enter(schema),
        lacks.join(" OR "),
        tables::POSTGRES,
        holding(&TRANSACTION_TABLES),
        schema::POSTGRES,
    )
}

#[derive(Default)]
struct Survey {
    /// The schemas to look in, in order.
    path: Vec<String>,
    /// Those that have a set of tables, and whether it is an extra one.
    sets: Vec<(String, bool)>,
}

impl Survey {
    /// The session's own path may have leaked from another client, or be the one that a pooler
    /// sets for all. So it counts, but only after the role's.
    async fn take(link: &mut dyn Link, wanted: &Wanted) -> Result<Self> {
        const ROLES_PATH: i64 = 0;
        const SESSIONS_PATH: i64 = 1;
        let path = |tag| format!("SELECT {tag}, unnest(current_schemas(false))::text;");
        let paths = match wanted {
            Wanted::Named(name) => {
                format!("SET LOCAL search_path = {};{}", identifier(name), path(ROLES_PATH))
            }
            Wanted::ByPath => format!("SET LOCAL search_path TO DEFAULT;{}", path(ROLES_PATH)),
            Wanted::Unsaid => {
                path(SESSIONS_PATH) + "SET LOCAL search_path TO DEFAULT;" + &path(ROLES_PATH)
            }
        };
        let sets = holding(&TABLES);
        let script =
            format!("{paths}SELECT 2, nspname, is_extra::int FROM ({sets}) AS sets ORDER BY 2;");
        let (mut survey, mut sessions) = (Self::default(), Vec::new());
        for row in link.run(script).await.map_err(|error| to_error(&error))? {
            match row.int(0)? {
                ROLES_PATH => survey.path.push(row.text(1)?),
                SESSIONS_PATH => sessions.push(row.text(1)?),
                _ => survey.sets.push((row.text(1)?, row.int(2)? != 0)),
            }
        }
        survey.path.extend(sessions);
        Ok(survey)
    }

    /// `None` if the tables have to be made. A set that is off the path is never used unasked,
    /// since whoever owns it could have our statements run code of theirs.
    fn choose(&self, wanted: &Wanted) -> Result<Option<&str>> {
        let has_set = |schema: &&str| self.sets.iter().any(|(name, _)| name == schema);
        let found = self.path.iter().map(String::as_str).find(has_set);
        if !matches!(wanted, Wanted::Unsaid) {
            return Ok(found);
        }
        let all_extra = self.sets.iter().all(|(_, is_extra)| *is_extra);
        let rivals = self
            .sets
            .iter()
            .filter(|(name, is_extra)| all_extra || !is_extra || found == Some(name));
        match rivals.map(|(name, _)| name).collect::<Vec<_>>()[..] {
            [] => Ok(None),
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
