//! What a database's error means for the caller.

use sqlx::error::DatabaseError;

use crate::base::error::{Error, ErrorKind};

const UNSUPPORTED_LOGIN: [&str; 3] = [
    "unknown authentication plugin",
    "unknown authentication method",
    "unsupported authentication method",
];

/// The SQLSTATE of a subquery with several rows, which is how our own checks of a server fail.
const FAILED_CHECK: &str = "21000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A deadlock or a serialization failure. The transaction must be run again.
    Conflict,
    /// A row, or SQLite's file, stayed locked for as long as the statement would wait.
    LockTimeout,
    MissingTable,
    /// Credentials, a right or a certificate.
    Refused,
    /// The URL names something that is not there.
    Invalid,
    /// The link failed, or the server cannot serve for now.
    Unavailable,
    Other,
}

impl Fault {
    pub(crate) fn of(error: &sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) => Self::of_reply(error.as_ref()),
            // The TLS library reports a certificate that it rejects as bad data.
            sqlx::Error::Io(error) if error.to_string().contains("certificate") => Self::Refused,
            sqlx::Error::Tls(_) => Self::Refused,
            // A way to log in that sqlx lacks, such as ed25519 or GSSAPI.
            sqlx::Error::Protocol(words)
                if UNSUPPORTED_LOGIN.iter().any(|it| words.contains(it)) =>
            {
                Self::Refused
            }
            sqlx::Error::Configuration(_) => Self::Invalid,
            sqlx::Error::Io(_)
            | sqlx::Error::Protocol(_)
            | sqlx::Error::PoolTimedOut
            | sqlx::Error::WorkerCrashed => Self::Unavailable,
            _ => Self::Other,
        }
    }

    fn of_reply(error: &dyn DatabaseError) -> Self {
        #[cfg(feature = "postgres")]
        if let Some(error) = error.try_downcast_ref::<sqlx::postgres::PgDatabaseError>() {
            return Self::of_postgres(error.code(), error.message());
        }
        #[cfg(feature = "mysql")]
        if let Some(error) = error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>() {
            return Self::of_mysql(error.number());
        }
        #[cfg(feature = "local")]
        if error.try_downcast_ref::<sqlx::sqlite::SqliteError>().is_some() {
            let code = error.code().and_then(|code| code.parse().ok());
            return Self::of_sqlite(code.unwrap_or(0), error.message());
        }
        Self::Other
    }

    #[cfg(feature = "postgres")]
    fn of_postgres(code: &str, message: &str) -> Self {
        let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
        match (code, code.get(..2).unwrap_or_default()) {
            ("40001" | "40P01", _) => Self::Conflict,
            ("55P03", _) => Self::LockTimeout,
            ("42P01", _) => Self::MissingTable,
            // 3F000: no schema on the search path is open to this role.
            ("42501" | "3F000", _) | (_, "28") => Self::Refused,
            ("3D000", _) => Self::Invalid,
            // PgBouncer gives all its own errors this one code.
            ("08P01", _) if says(&["authentication failed", "no such user", "SSL required"]) => {
                Self::Refused
            }
            ("08P01", _) if says(&["no such database", "unsupported startup"]) => Self::Invalid,
            // 25006: read-only, as a server is for a while during a failover. 25P03 and 25P04: a
            // transaction took too long, and the server has ended the session.
            ("25006" | "25P03" | "25P04", _) | (_, "08" | "53" | "57" | "58") => Self::Unavailable,
            _ => Self::Other,
        }
    }

    #[cfg(feature = "mysql")]
    fn of_mysql(number: u16) -> Self {
        match number {
            1020 | 1213 | 3101 => Self::Conflict,
            1205 | 3572 => Self::LockTimeout,
            1146 => Self::MissingTable,
            1044 | 1045 | 1130 | 1142 | 1143 | 1227 | 1698 | 1820 | 1862 | 3118 | 3159 | 4151 => {
                Self::Refused
            }
            1046 | 1049 => Self::Invalid,
            // Out of space or connections.
            1021 | 1040 | 1114 | 1203 | 1226 => Self::Unavailable,
            // Read-only, as a server is for a while during a failover.
            1290 | 1792 | 1836 => Self::Unavailable,
            // Shutting down, or the statement or its connection was ended.
            1047
            | 1053
            | 1152
            | 1154..=1161
            | 1180
            | 1184
            | 1317
            | 1412
            | 1927
            | 1969
            | 3024
            | 3032
            | 4031 => Self::Unavailable,
            _ => Self::Other,
        }
    }

    #[cfg(feature = "local")]
    fn of_sqlite(extended_code: i32, message: &str) -> Self {
        const BUSY_SNAPSHOT: i32 = 517;
        match extended_code & 0xff {
            _ if extended_code == BUSY_SNAPSHOT => Self::Conflict,
            1 if message.starts_with("no such table") => Self::MissingTable,
            // BUSY, LOCKED
            5 | 6 => Self::LockTimeout,
            // PERM, READONLY, CANTOPEN
            3 | 8 | 14 => Self::Refused,
            // IOERR, FULL, PROTOCOL
            10 | 13 | 15 => Self::Unavailable,
            _ => Self::Other,
        }
    }
}

/// The error of a statement that is safe to send again.
pub(crate) fn to_error(error: &sqlx::Error) -> Error {
    let words = match error {
        sqlx::Error::Database(error) if error.code().as_deref() == Some(FAILED_CHECK) => {
            return Error::unreachable("the server is read-only, or its set-up has just changed");
        }
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::Io(error) => error.to_string(),
        _ => error.to_string(),
    };
    match Fault::of(error) {
        Fault::Refused => {
            Error::new(ErrorKind::Refused, format!("database access refused: {words}"))
        }
        Fault::Invalid => Error::invalid(format!("the database cannot be used: {words}")),
        Fault::Other => Error::new(ErrorKind::Store, format!("the database failed: {words}")),
        Fault::Conflict | Fault::LockTimeout | Fault::MissingTable | Fault::Unavailable => {
            Error::unreachable(words)
        }
    }
}
