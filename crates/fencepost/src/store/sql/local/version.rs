//! Refuses an SQLite with the race between a checkpoint and a writer that corrupts a database.

use crate::base::error::{Error, ErrorKind, Result};

#[allow(unsafe_code, reason = "the library that is linked may differ from its bindings")]
pub(super) fn check_linked() -> Result<()> {
    // SAFETY: it returns a constant.
    check(unsafe { libsqlite3_sys::sqlite3_libversion_number() })
}

fn check(number: i32) -> Result<()> {
    if number >= 3_051_003 {
        return Ok(());
    }
    let (major, minor, patch) = (number / 1_000_000, number / 1000 % 1000, number % 1000);
    Err(Error::new(
        ErrorKind::Incompatible,
        format!(
            "local: needs SQLite 3.51.3 or later, since writers can corrupt a database in \
             {major}.{minor}.{patch}: run `cargo update libsqlite3-sys` and build again"
        ),
    ))
}

#[test]
fn an_sqlite_with_the_race_is_refused_by_name() {
    assert!(check(3_051_002).unwrap_err().to_string().contains("3.51.2"));
    check(3_051_003).unwrap();
}
