//! Sessions on any other driver, which needs only to run a statement.

use std::fmt;
use std::ops::{Deref, DerefMut};

use futures_util::FutureExt;

use crate::base::error::{Error, Result, Source};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::transaction::failure::Failure;
use crate::transaction::session::{
    HasSession, PROBE, Reply, Sealed, Session, SqlDatabase, SqlTransaction, owned, query,
};

/// How fencepost runs a statement on a driver other than sqlx 0.9.
///
/// Implement it for a type of your own, and put the driver's transactions in a
/// [`DriverTransaction`]. [`fence`](crate::Held::fence), [`lock`](crate::transaction::lock) and
/// [`once`](crate::transaction::once) then take them. It needs no Cargo feature.
///
/// ```no_run
/// use fencepost::SqlDialect;
/// use fencepost::transaction::{DriverTransaction, SqlDriver, SqlError};
///
/// struct TokioPostgres;
///
/// impl SqlDriver for TokioPostgres {
///     type Transaction<'c> = tokio_postgres::Transaction<'c>;
///     const DIALECT: SqlDialect = SqlDialect::Postgres;
///     const JOINS_STATEMENTS: bool = true;
///
///     async fn run(tx: &mut Self::Transaction<'_>, sql: &str) -> Result<Vec<String>, SqlError> {
///         let replies = tx.simple_query(sql).await.map_err(|error| match error.as_db_error() {
///             Some(db) => SqlError::database(db.code().code(), db.message()).caused_by(error),
///             None => SqlError::connection(&error).caused_by(error),
///         })?;
///         let values = replies.iter().filter_map(|reply| match reply {
///             tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0).map(String::from),
///             _ => None,
///         });
///         Ok(values.collect())
///     }
/// }
///
/// async fn sell(db: &mut tokio_postgres::Client, held: fencepost::Held) -> anyhow::Result<()> {
///     let mut tx = DriverTransaction::<TokioPostgres>::new(db.transaction().await?).await?;
///     held.fence(&mut tx).await?;
///     tx.execute("UPDATE stock SET items = items - 1 WHERE id = 42", &[]).await?;
///     Ok(tx.into_inner()?.commit().await?)
/// }
/// ```
pub trait SqlDriver: 'static {
    /// The driver's transaction, or a connection on which you have begun one.
    type Transaction<'c>: Send;

    /// The kind of database.
    const DIALECT: SqlDialect;

    /// Whether [`run`](Self::run) takes several statements with `;` between them, and stops at
    /// the first that fails. That saves round trips.
    const JOINS_STATEMENTS: bool = false;

    /// Runs `sql`, and gives the first column of each row as text, with numbers in decimal.
    ///
    /// It has no parameters and differs from call to call, so do not keep it prepared.
    fn run(
        tx: &mut Self::Transaction<'_>,
        sql: &str,
    ) -> impl Future<Output = Result<Vec<String>, SqlError>> + Send;
}

/// Why [`SqlDriver::run`] failed.
#[derive(Debug)]
pub struct SqlError {
    code: Option<String>,
    message: String,
    source: Option<Source>,
}

impl SqlError {
    /// An error that the database sent, with its own message. `code` is the SQLSTATE on
    /// PostgreSQL, the error number on MySQL, and the extended result code on SQLite.
    pub fn database(code: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self { code: Some(code.to_string()), ..Self::connection(message) }
    }

    /// A failure of the connection, which callers get as [`Unreachable`](crate::ErrorKind::Unreachable).
    pub fn connection(message: impl fmt::Display) -> Self {
        Self { code: None, message: message.to_string(), source: None }
    }

    /// Keeps the driver's error as the [source](std::error::Error::source) of fencepost's.
    pub fn caused_by(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    fn on(self, dialect: SqlDialect) -> Failure {
        let mut failure = match &self.code {
            Some(code) => Failure::of_code(dialect, code, &self.message),
            None => Failure::new(Fault::Unavailable, &self.message),
        };
        failure.source = self.source;
        failure
    }
}

/// A transaction of a [`SqlDriver`], to which it dereferences. Commit it through
/// [`into_inner`](Self::into_inner).
pub struct DriverTransaction<'c, D: SqlDriver> {
    inner: D::Transaction<'c>,
    /// How many savepoints of ours are open.
    depth: usize,
    /// A call was dropped midway, and only a rollback can take back what it had done.
    is_interrupted: bool,
    is_forbidden: bool,
}

impl<'c, D: SqlDriver> DriverTransaction<'c, D> {
    /// Takes a transaction that has begun, and asks the database whether it has.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) under autocommit, where a fence or a row lock would
    /// end with its own statement and protect nothing.
    pub async fn new(inner: D::Transaction<'c>) -> Result<Self> {
        let mut this = Self { inner, depth: 0, is_interrupted: false, is_forbidden: false };
        match this.is_open().await {
            Ok(true) => Ok(this),
            Ok(false) => Err(Error::invalid(
                "the connection is not in a transaction, so each statement would commit by \
                 itself: begin one first",
            )),
            Err(failure) => Err(failure.about("the transaction")),
        }
    }

    /// Whether [`into_inner`](Self::into_inner) would refuse it. The work of a
    /// [`once`](crate::transaction::once) can ask this too.
    pub fn must_roll_back(&self) -> bool {
        self.is_forbidden || self.is_interrupted
    }

    /// Gives the driver's transaction back, for you to commit.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if it must not commit: its fence was refused, or one
    /// of fencepost's calls on it was dropped midway or panicked. The driver's transaction is then
    /// dropped. If that does not roll it back, do so yourself.
    pub fn into_inner(self) -> Result<D::Transaction<'c>> {
        let cause = if self.is_forbidden {
            "its fence did not pass, or the database has ended it"
        } else if self.is_interrupted || self.depth > 0 {
            "a call on it was dropped midway"
        } else {
            return Ok(self.inner);
        };
        Err(Error::invalid(format!("this transaction must be rolled back: {cause}")))
    }

    async fn is_open(&mut self) -> Result<bool, Failure> {
        if D::DIALECT == SqlDialect::Sqlite {
            // A savepoint would begin a transaction there.
            return match query(self, "BEGIN").await {
                Ok(_) => query(self, "ROLLBACK").await.map(|_| false),
                Err(failure) if failure.code == "1" => Ok(true),
                Err(failure) => Err(failure),
            };
        }
        match self.run(owned(PROBE)).await {
            Ok(_) => Ok(true),
            Err(failure) if failure.fault == Fault::Conflict => Ok(false),
            Err(failure) => Err(failure),
        }
    }
}

impl<D: SqlDriver> Session for DriverTransaction<'_, D> {
    fn dialect(&self) -> SqlDialect {
        D::DIALECT
    }

    fn run(&mut self, statements: Vec<String>) -> Reply<'_, Vec<String>> {
        let messages = if D::JOINS_STATEMENTS { vec![statements.join("; ")] } else { statements };
        Box::pin(async move {
            let was_interrupted = std::mem::replace(&mut self.is_interrupted, true);
            let mut outcome = Ok(Vec::new());
            for sql in messages {
                let Ok(values) = &mut outcome else { break };
                match D::run(&mut self.inner, &sql).await {
                    Ok(more) => values.extend(more),
                    Err(error) => outcome = Err(error.on(D::DIALECT)),
                }
            }
            self.is_interrupted = was_interrupted;
            outcome
        })
    }

    fn begin_savepoint(&mut self) -> Reply<'_, usize> {
        Box::pin(async {
            // Elsewhere a savepoint outside a transaction is no error, and a claim would commit.
            if D::DIALECT != SqlDialect::Postgres && !self.is_open().await? {
                return Err(Failure::transaction_ended());
            }
            let depth = self.depth + 1;
            query(self, setting(depth)).await?;
            self.depth = depth;
            Ok(depth)
        })
    }

    fn keep_savepoint<'a>(
        &'a mut self,
        open: &'a mut Option<usize>,
        last: String,
    ) -> Reply<'a, ()> {
        Box::pin(async {
            let Some(depth) = open.take() else { return Ok(()) };
            self.depth = depth - 1;
            match self.run(vec![last, format!("RELEASE {}", setting(depth))]).await {
                Ok(_) => Ok(()),
                Err(failure) => self.undo_savepoint(depth).await.and(Err(failure)),
            }
        })
    }

    fn undo_savepoint(&mut self, depth: usize) -> Reply<'_, ()> {
        self.depth = depth - 1;
        let ending = ["ROLLBACK TO", "RELEASE"].map(|verb| format!("{verb} {}", setting(depth)));
        Box::pin(async {
            let undone = self.run(ending.into()).await;
            self.is_forbidden |= undone.is_err();
            undone.map(drop)
        })
    }

    /// A rollback at the next call would also take what the caller has written meanwhile.
    fn drop_savepoint(&mut self, depth: usize) {
        (self.depth, self.is_interrupted) = (depth - 1, true);
    }

    fn open_savepoints(&self) -> Vec<String> {
        (1..=self.depth).map(setting).collect()
    }

    fn forbid_commit(&mut self) -> Reply<'_, ()> {
        self.is_forbidden = true;
        std::future::ready(Ok(())).boxed()
    }
}

fn setting(depth: usize) -> String {
    format!("SAVEPOINT fencepost_{depth}")
}

impl<D: SqlDriver> Sealed for D {}

impl<D: SqlDriver> SqlDatabase for D {
    type Transaction<'c> = DriverTransaction<'c, D>;
}

impl<D: SqlDriver> SqlTransaction for DriverTransaction<'_, D> {
    type Database = D;
}

impl<D: SqlDriver> HasSession for DriverTransaction<'_, D> {
    fn session(&mut self) -> &mut dyn Session {
        self
    }
}

impl<'c, D: SqlDriver> Deref for DriverTransaction<'c, D> {
    type Target = D::Transaction<'c>;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl<D: SqlDriver> DerefMut for DriverTransaction<'_, D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}

impl<D: SqlDriver> fmt::Debug for DriverTransaction<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DriverTransaction").field("dialect", &D::DIALECT).finish_non_exhaustive()
    }
}
