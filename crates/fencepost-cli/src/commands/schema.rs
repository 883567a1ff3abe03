//! `fencepost schema`

use clap::Args;

use crate::exit::{Exit, Failure};
use crate::stdout::print;
use crate::store::Store;

const EXAMPLES: &str = "\
Examples:
  fencepost schema postgres > migrations/0007_fencepost.sql
  fencepost schema --store mysql://db/shop | mysql shop";

/// Print the SQL that creates fencepost's tables
///
/// For teams that manage their schemas themselves. It connects to nothing, and the SQL is safe to
/// run twice.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Schema {
    /// postgres, mysql, mariadb or sqlite [default: that of the store's URL]
    database: Option<String>,
}

impl Schema {
    pub(super) fn execute(
        self,
        store: impl FnOnce() -> Result<Store, Failure>,
    ) -> Result<Exit, Failure> {
        let sql = match &self.database {
            Some(database) => sql_for(database)?,
            None => sql_for(store()?.url()?)?,
        };
        print(|out| out.write_all(sql.as_bytes()))?;
        Ok(Exit::SUCCESS)
    }
}

#[cfg(any(feature = "local", feature = "postgres", feature = "mysql"))]
fn sql_for(database: &str) -> Result<String, Failure> {
    Ok(fencepost::schema(database.parse()?))
}

#[cfg(not(any(feature = "local", feature = "postgres", feature = "mysql")))]
fn sql_for(_database: &str) -> Result<String, Failure> {
    Err(Failure::usage("this build has none of the Cargo features local, postgres and mysql"))
}
