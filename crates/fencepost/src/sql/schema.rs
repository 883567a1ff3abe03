//! The script that creates all of fencepost's tables in one database.

use super::dialect::SqlDialect;
use super::{store_tables, transaction_tables};

/// A script that creates the tables of the store and of transactions, and nothing else.
pub(crate) fn tables(dialect: SqlDialect) -> String {
    match dialect {
        SqlDialect::Postgres => [transaction_tables::POSTGRES, store_tables::POSTGRES].join("\n"),
        SqlDialect::MySql => [transaction_tables::MYSQL, store_tables::MYSQL].join("\n"),
        SqlDialect::Sqlite => transaction_tables::SQLITE.to_owned(),
    }
}
