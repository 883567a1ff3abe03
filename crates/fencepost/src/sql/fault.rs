//! The one table of what a database's error codes mean.

use super::dialect::SqlDialect;

/// The SQLSTATE by which our own statements refuse a session that would use another set of tables.
pub(crate) const OTHER_SCHEMA: &str = "FP001";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A deadlock or a serialization failure. The transaction must be run again.
    Conflict,
    /// A row, a table or SQLite's file stayed locked for as long as the statement would wait.
    LockTimeout,
    /// The statement ran into its time limit, or was cancelled.
    StatementTimeout,
    MissingTable,
    /// See [`OTHER_SCHEMA`].
    OtherSchema,
    /// The server is too old for a setting.
    UnknownSetting,
    /// Credentials, a right or a certificate.
    Refused,
    /// The URL names something that is not there.
    Invalid,
    /// The transaction is read-only, or the server is, as for a while during a failover.
    ReadOnly,
    /// The connection failed, or the server cannot serve for now.
    Unavailable,
    Other,
}

impl Fault {
    /// `code` is the SQLSTATE on PostgreSQL, the error number on MySQL, and the extended result
    /// code on SQLite.
    pub(crate) fn of_code(dialect: SqlDialect, code: &str, message: &str) -> Self {
        match dialect {
            SqlDialect::Postgres => Self::of_postgres(code, message),
            SqlDialect::MySql => Self::of_mysql(code.parse().unwrap_or(0), message),
            SqlDialect::Sqlite => Self::of_sqlite(code.parse().unwrap_or(0), message),
        }
    }

    fn of_postgres(code: &str, message: &str) -> Self {
        let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
        match (code, code.get(..2).unwrap_or_default()) {
            ("40001" | "40P01", _) => Self::Conflict,
            ("55P03", _) => Self::LockTimeout,
            ("57014", _) => Self::StatementTimeout,
            ("42P01", _) => Self::MissingTable,
            (OTHER_SCHEMA, _) => Self::OtherSchema,
            // 3F000: no schema on the search path is open to this role.
            ("42501" | "3F000", _) | (_, "28") => Self::Refused,
            ("3D000", _) => Self::Invalid,
            // PgBouncer gives all its own errors this one code.
            ("08P01", _) if says(&["authentication failed", "no such user", "SSL required"]) => {
                Self::Refused
            }
            ("08P01", _) if says(&["no such database", "unsupported startup"]) => Self::Invalid,
            ("25006", _) => Self::ReadOnly,
            // 25P03 and 25P04: a transaction took too long, and the server has ended the session.
            ("25P03" | "25P04", _) | (_, "08" | "53" | "57" | "58") => Self::Unavailable,
            _ => Self::Other,
        }
    }

    fn of_mysql(number: u16, message: &str) -> Self {
        match number {
            // 1020 is MariaDB's snapshot check, and 3101 Group Replication's.
            1020 | 1213 | 3101 => Self::Conflict,
            // The server has ended the transaction without the driver's knowing. The word is not
            // translated, and the same number also stands for a missing procedure.
            1305 if message.contains("SAVEPOINT") => Self::Conflict,
            1205 | 3572 => Self::LockTimeout,
            1969 | 3024 => Self::StatementTimeout,
            1146 => Self::MissingTable,
            1193 => Self::UnknownSetting,
            1044 | 1045 | 1130 | 1142 | 1143 | 1227 | 1370 | 1698 => Self::Refused,
            // An expired password, a locked account, or a login without TLS.
            1820 | 1862 | 3118 | 3159 | 4151 => Self::Refused,
            1046 | 1049 => Self::Invalid,
            1290 | 1792 | 1836 => Self::ReadOnly,
            // Out of space or connections.
            1021 | 1040 | 1114 | 1203 | 1226 => Self::Unavailable,
            // Starting, shutting down or offline.
            1047 | 1053 | 3032 => Self::Unavailable,
            // The statement, the commit or the connection was ended.
            1152 | 1154..=1161 | 1180 | 1184 | 1317 | 1412 | 1927 | 4031 => Self::Unavailable,
            _ => Self::Other,
        }
    }

    fn of_sqlite(extended_code: i32, message: &str) -> Self {
        const BUSY_SNAPSHOT: i32 = 517;
        match extended_code & 0xff {
            _ if extended_code == BUSY_SNAPSHOT => Self::Conflict,
            // It is 17, SCHEMA, if another connection has just changed the tables.
            1 | 17 if message.starts_with("no such table") => Self::MissingTable,
            1 if message.starts_with("no such savepoint") => Self::Conflict,
            // BUSY
            5 => Self::LockTimeout,
            // LOCKED, which no wait ends.
            6 => Self::Conflict,
            // PERM, READONLY, CANTOPEN
            3 | 8 | 14 => Self::Refused,
            // IOERR, FULL, PROTOCOL
            10 | 13 | 15 => Self::Unavailable,
            _ => Self::Other,
        }
    }
}

#[cfg(feature = "_sql")]
impl Fault {
    pub(crate) fn of(error: &sqlx::Error) -> Self {
        use sqlx::Error::*;
        // Ways to log in that sqlx lacks, such as ed25519 or GSSAPI.
        const UNSUPPORTED_LOGIN: [&str; 3] = [
            "unknown authentication plugin",
            "unknown authentication method",
            "unsupported authentication method",
        ];
        match error {
            Database(error) => code_of(error.as_ref()).map_or(Self::Other, |(dialect, code)| {
                Self::of_code(dialect, &code, error.message())
            }),
            // The TLS library reports a certificate that it rejects as bad data.
            Io(error) if error.to_string().contains("certificate") => Self::Refused,
            Tls(_) => Self::Refused,
            Protocol(words) if UNSUPPORTED_LOGIN.iter().any(|it| words.contains(it)) => {
                Self::Refused
            }
            Configuration(_) => Self::Invalid,
            // A savepoint found no transaction to be part of.
            BeginFailed => Self::Conflict,
            Io(_) | Protocol(_) | PoolClosed | PoolTimedOut | WorkerCrashed => Self::Unavailable,
            _ => Self::Other,
        }
    }
}

/// Which database gave `error`, and its code as [`Fault::of_code`] takes it.
#[cfg(feature = "_sql")]
pub(crate) fn code_of(error: &dyn sqlx::error::DatabaseError) -> Option<(SqlDialect, String)> {
    #[cfg(feature = "postgres")]
    if let Some(error) = error.try_downcast_ref::<sqlx::postgres::PgDatabaseError>() {
        return Some((SqlDialect::Postgres, error.code().to_owned()));
    }
    #[cfg(feature = "mysql")]
    if let Some(error) = error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>() {
        return Some((SqlDialect::MySql, error.number().to_string()));
    }
    #[cfg(feature = "local")]
    if error.try_downcast_ref::<sqlx::sqlite::SqliteError>().is_some() {
        return Some((SqlDialect::Sqlite, error.code()?.into_owned()));
    }
    None
}

/// Whether the server has no connection left for this user.
#[cfg(feature = "_sql")]
pub(crate) fn is_connection_limit(error: &dyn sqlx::error::DatabaseError) -> bool {
    let says = |words| error.message().contains(words);
    code_of(error).is_some_and(|(dialect, code)| match (dialect, code.as_str()) {
        (SqlDialect::Postgres, "53300") | (SqlDialect::MySql, "1040" | "1203") => true,
        (SqlDialect::Postgres, "08P01") => says("no more connections allowed"),
        (SqlDialect::MySql, "1226") => says("max_user_connections"),
        _ => false,
    })
}
