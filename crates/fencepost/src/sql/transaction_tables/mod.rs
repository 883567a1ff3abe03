//! The tables that `transaction` keeps in the caller's database. Each text can be run twice.

pub(crate) const POSTGRES: &str = include_str!("postgres.sql");
pub(crate) const MYSQL: &str = include_str!("mysql.sql");
pub(crate) const SQLITE: &str = include_str!("sqlite.sql");

/// The PostgreSQL advisory lock under which any of fencepost's tables is created, since
/// `CREATE TABLE IF NOT EXISTS` fails there when it races. It spells "fencepos".
pub(crate) const CREATION_LOCK: i64 = 0x6665_6e63_6570_6f73;

/// The version in each row's `format` column.
pub(crate) const FORMAT: u32 = 1;

pub(crate) const ROW_LOCKS: &str = "fencepost_row_locks";
pub(crate) const FENCES: &str = "fencepost_fences";
pub(crate) const ONCE: &str = "fencepost_once";

/// The single statements of one of the scripts.
pub(crate) fn statements(script: &str) -> Vec<String> {
    script.split_terminator(";\n").map(str::to_owned).collect()
}
