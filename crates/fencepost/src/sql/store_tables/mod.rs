//! The tables of the stores. Each script is safe to run twice, and writes the format last, so
//! that whoever can read the format finds every table.

/// The version of the tables' layout and meaning, as kept in `fencepost_format`.
pub(crate) const FORMAT: u32 = 1;

pub(crate) const POSTGRES: &str = include_str!("postgres.sql");
pub(crate) const MYSQL: &str = include_str!("mysql.sql");
pub(crate) const SQLITE: &str = include_str!("sqlite.sql");
