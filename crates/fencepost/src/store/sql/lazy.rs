//! A connection that opens when it is needed, and is never used again after a failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::backend::{Backend, Fitness};
use super::connection::{Link, Row};
use super::failure::{Fault, to_error};
use super::tables::FORMAT;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::lock;

/// How long a server is taken to be as fit as it was.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Line {
    backend: Arc<dyn Backend>,
    state: Mutex<State>,
    /// Where the client's newest connection led. After a failover, an older one may still lead to
    /// the former primary, which would deny the tickets and records of the new one.
    server: Arc<std::sync::Mutex<String>>,
}

#[derive(Default)]
enum State {
    #[default]
    Unopened,
    /// A table has been dropped, so the next connection creates it again.
    LacksTable,
    Open(Connection),
    Closed,
}

struct Connection {
    link: Box<dyn Link>,
    fitness: Fitness,
    checked: Instant,
}

impl Line {
    /// Lines that keep to one server.
    pub(super) fn several<const N: usize>(backend: &Arc<dyn Backend>) -> [Arc<Self>; N] {
        let server = Arc::default();
        std::array::from_fn(|_| {
            let (backend, server) = (backend.clone(), Arc::clone(&server));
            Arc::new(Self { backend, state: Mutex::default(), server })
        })
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        self.backend.as_ref()
    }

    /// Connects now if it has to, so that a failure to do so is known as such.
    pub(super) async fn open(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        *state = State::Open(self.take_connection(&mut state).await?);
        Ok(())
    }

    /// Whether it is open and idle.
    pub(super) fn is_ready(&self) -> bool {
        self.state
            .try_lock()
            .is_ok_and(|state| matches!(&*state, State::Open(it) if self.is_current(it)))
    }

    fn is_current(&self, connection: &Connection) -> bool {
        let Fitness { server, obstacle, .. } = &connection.fitness;
        server.is_empty() || obstacle.is_some() || *server == *lock(&self.server)
    }

    /// Sends `script` as one message, unless locks would not exclude on this server.
    pub(super) async fn run(&self, mut script: String) -> Result<Vec<Row>> {
        let mut state = self.state.lock().await;
        let mut connection = self.take_connection(&mut state).await?;
        if connection.fitness.obstacle.is_some() {
            connection.fitness = self.backend.examine(connection.link.as_mut()).await?;
        }
        if let Some(obstacle) = connection.fitness.obstacle.clone() {
            *state = State::Open(connection);
            return Err(obstacle);
        }
        if connection.checked.elapsed() >= RECHECK_INTERVAL {
            script.insert_str(0, &connection.fitness.recheck);
            connection.checked = Instant::now();
        }
        send(&mut state, connection, script).await
    }

    /// Runs queries that change nothing and grant nothing.
    pub(super) async fn read(&self, queries: &str) -> Result<Vec<Row>> {
        let mut state = self.state.lock().await;
        let connection = self.take_connection(&mut state).await?;
        send(&mut state, connection, self.backend.read(queries)).await
    }

    /// Looks at the server anew.
    #[cfg(feature = "_sql_server")]
    pub(super) async fn examine(&self) -> Result<Fitness> {
        let mut state = self.state.lock().await;
        let mut connection = self.take_connection(&mut state).await?;
        let fitness = self.backend.examine(connection.link.as_mut()).await?;
        *state = State::Open(Connection { fitness: fitness.clone(), ..connection });
        Ok(fitness)
    }

    pub(super) async fn close(&self) {
        let state = std::mem::replace(&mut *self.state.lock().await, State::Closed);
        if let State::Open(connection) = state {
            connection.link.end().await;
        }
    }

    async fn take_connection(&self, state: &mut State) -> Result<Connection> {
        match std::mem::take(state) {
            State::Open(connection) if self.is_current(&connection) => Ok(connection),
            State::Open(_) | State::Unopened => self.connect(false).await,
            State::LacksTable => self.connect(true).await,
            State::Closed => {
                *state = State::Closed;
                Err(Error::closed())
            }
        }
    }

    /// Looks before it creates, since even `IF NOT EXISTS` needs the right to create.
    async fn connect(&self, lacks_table: bool) -> Result<Connection> {
        let mut link = self.backend.open().await.map_err(|error| to_error(&error))?;
        let fitness = self.backend.examine(link.as_mut()).await?;
        let query = "SELECT version FROM fencepost_format ORDER BY version DESC LIMIT 1";
        let format = match link.run(self.backend.standalone(query)).await {
            Ok(rows) => rows.first().map(|row| row.int(0)).transpose()?,
            Err(error) if Fault::of(&error) == Fault::MissingTable => None,
            Err(error) => return Err(without_tables(&error)),
        };
        if let Some(found) = format.filter(|found| *found > FORMAT.into()) {
            let found = found.try_into().unwrap_or(u32::MAX);
            return Err(Error::newer_format("the database's fencepost schema", found, FORMAT));
        }
        if format.is_none() || lacks_table {
            if let Some(obstacle) = fitness.obstacle {
                return Err(obstacle);
            }
            let created = self.backend.create_tables(link.as_mut()).await;
            created.map_err(|error| without_tables(&error))?;
        }
        // A standby that the address led to for a moment must not draw the others away.
        if fitness.obstacle.is_none() && !fitness.server.is_empty() {
            lock(&self.server).clone_from(&fitness.server);
        }
        Ok(Connection { link, fitness, checked: Instant::now() })
    }
}

/// The connection is out of `state` meanwhile, so a failure or a timeout closes it, which rolls
/// back whatever it had begun.
async fn send(state: &mut State, mut connection: Connection, script: String) -> Result<Vec<Row>> {
    let outcome = connection.link.run(script).await;
    *state = match &outcome {
        Ok(_) => State::Open(connection),
        Err(error) if Fault::of(error) == Fault::MissingTable => State::LacksTable,
        Err(_) => State::Unopened,
    };
    outcome.map_err(|error| to_error(&error))
}

pub(super) fn without_tables(error: &sqlx::Error) -> Error {
    let error = to_error(error);
    if error.kind() != ErrorKind::Refused {
        return error;
    }
    error.noting(
        "fencepost's tables are missing or closed to this user: `fencepost schema` prints them, \
         and each needs SELECT, INSERT, UPDATE and DELETE",
    )
}
