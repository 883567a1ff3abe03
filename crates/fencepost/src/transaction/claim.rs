//! One attempt at a run-once key: taking its row, and filling it in.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::prune;
use super::savepoint::Savepoint;
use super::session::{Session, SqlTransaction, query};
use super::upsert::{Limits, Purpose, Upsert, postgres, read_row};
use crate::base::error::{Error, ErrorKind, Result};
use crate::once::{Fingerprint, Key, Record, RecordBody};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::sql::transaction_tables::{FORMAT, ONCE};

/// One run in this many also removes expired records, up to four times as many.
const SWEEP_EVERY: u16 = 16;

pub(super) struct Claim {
    pub key: Key,
    pub fingerprint: Option<Fingerprint>,
    pub keep: Duration,
    pub timeout: Option<Duration>,
    /// Tells this attempt's row from any other's.
    pub attempt: u64,
}

impl Claim {
    /// Takes the key's row, or locks it and gives the body of the live record in it.
    pub(super) async fn take(&self, session: &mut dyn Session) -> Result<Option<Vec<u8>>> {
        let dialect = session.dialect();
        let upsert = Upsert {
            purpose: Purpose::Claim,
            table: ONCE,
            name: self.name(dialect),
            constant: Vec::new(),
            changing: vec![
                ("attempt", self.attempt.to_string()),
                ("body", "NULL".into()),
                ("expires_ms", self.expiry(dialect)),
            ],
            only_if: format!("{ONCE}.expires_ms <= {}", dialect.now_millis()),
            proof: format!("attempt = {}", self.attempt),
        };
        let is_taken = upsert.apply(session, Limits::waiting(self.timeout)).await;
        if is_taken.map_err(|failure| failure.about(&self.key))? {
            return Ok(None);
        }
        let body = upsert.obstacle(session, &[&dialect.hex("body")], &self.key).await?;
        Ok(Some(hex::decode(body).unwrap_or_default()))
    }

    pub(super) fn replay<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        let key = &self.key;
        let result = self.decode(body)?.map(|body| body.replay(key, self.fingerprint.as_ref()));
        result.transpose()?.flatten().ok_or_else(|| {
            let message = format!(
                "{key} has a run without a result: either this call is inside that run, or its \
                 work committed the transaction midway, as any DDL does on MySQL"
            );
            Error::new(ErrorKind::OutcomeUnknown, message)
        })
    }

    /// The body that records `value`, and whether it has the value itself.
    pub(super) fn encode(&self, value: &impl Serialize) -> (Vec<u8>, Result<()>) {
        let (body, kept) = RecordBody::finished(&self.key, self.fingerprint.clone(), value);
        (body.encode(), kept)
    }

    /// Writes the record, and makes it and the work part of the caller's transaction.
    pub(super) async fn complete<T: SqlTransaction>(
        &self,
        savepoint: &mut Savepoint<'_, T>,
        body: Vec<u8>,
    ) -> Result<()> {
        let (dialect, attempt) = (savepoint.tx.session().dialect(), self.attempt);
        let (name, body, expiry) = (self.name(dialect), dialect.bytes(body), self.expiry(dialect));
        let completion = if dialect == SqlDialect::Postgres {
            // An UPDATE counts as a read, and at SERIALIZABLE it would make neighbouring keys conflict.
            format!(
                "INSERT INTO {ONCE} (name, format, attempt, body, expires_ms) \
                 VALUES ({name}, {FORMAT}, {attempt}, {body}, {expiry}) ON CONFLICT (name) \
                 DO UPDATE SET body = excluded.body, expires_ms = excluded.expires_ms"
            )
        } else {
            format!(
                "UPDATE {ONCE} SET body = {body}, expires_ms = {expiry} \
                 WHERE name = {name} AND attempt = {attempt}"
            )
        };
        let mut outcome = savepoint.keep(completion).await;
        // It comes last: on MySQL, two that had swept would each wait to write in the other's gap.
        if outcome.is_ok() && attempt.is_multiple_of(SWEEP_EVERY.into()) {
            let limit = usize::from(SWEEP_EVERY) * 4;
            outcome = prune::sweep(savepoint.tx.session(), &name, limit).await;
        }
        outcome.map_err(|failure| failure.about(&self.key))
    }

    /// Deletes the row that [`take`](Self::take) has locked.
    pub(super) async fn remove<T: SqlTransaction>(
        &self,
        savepoint: &mut Savepoint<'_, T>,
    ) -> Result<()> {
        let name = self.name(savepoint.tx.session().dialect());
        let removed = savepoint.keep(format!("DELETE FROM {ONCE} WHERE name = {name}")).await;
        removed.map_err(|failure| failure.about(&self.key))
    }

    /// The key's live record, by a plain read.
    pub(super) async fn look(&self, session: &mut dyn Session) -> Result<Option<Record>> {
        let dialect = session.dialect();
        let probe = format!("SELECT 1 FROM {ONCE} WHERE false");
        let probed = match dialect {
            SqlDialect::Postgres => {
                postgres::run(session, &probe, Limits::default()).await.map(drop)
            }
            _ => query(session, probe).await.map(drop),
        };
        match probed {
            Err(failure) if failure.fault == Fault::MissingTable => return Ok(None),
            outcome => outcome.map_err(|failure| failure.about(&self.key))?,
        }
        let is_live = format!(
            "name = {} AND (expires_ms > {} OR format <> {FORMAT})",
            self.name(dialect),
            dialect.now_millis()
        );
        let row = read_row(session, ONCE, &[&dialect.hex("body")], &is_live, &self.key).await?;
        let body = row.map(|body| self.decode(&hex::decode(body).unwrap_or_default()));
        Ok(body.transpose()?.map(|body| Record::in_transaction(self.key.clone(), body)))
    }

    /// A claim has no body.
    fn decode(&self, body: &[u8]) -> Result<Option<RecordBody>> {
        (!body.is_empty()).then(|| RecordBody::decode(&self.key, body)).transpose()
    }

    fn name(&self, dialect: SqlDialect) -> String {
        dialect.bytes(self.key.digest())
    }

    fn expiry(&self, dialect: SqlDialect) -> String {
        format!("{} + {}", dialect.now_millis(), self.keep.as_millis())
    }
}
