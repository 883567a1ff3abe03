//! The stored form of a record, which `docs/formats/run-once.md` describes.

use std::fmt::Display;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::key::{Fingerprint, Key, check_keep};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::token::Token;
use crate::store::{MAX_RECORD_BYTES, SMALL_RECORD_BYTES};

pub(super) const FORMAT: u32 = 1;
/// What the start of a mark's JSON has, and that of no other body.
pub(super) const MARKER: &str = r#""state":{"started":"#;
/// The body of the record that says that a mark was withdrawn.
pub(super) const WITHDRAWAL: &[u8] = br#"{"format":1}"#;
/// Leaves room for the rest of the body.
const MAX_RESULT_BYTES: usize = MAX_RECORD_BYTES - 1000;
/// Of the reason why a result was not kept, which may quote the caller's own error.
const MAX_REASON_BYTES: usize = 500;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RecordBody {
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    fingerprint: Option<Fingerprint>,
    state: RunState,
    /// When a periodic key is next due. A mark has the time that its success would give.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) due_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum RunState {
    /// All but `token` is for whoever settles interrupted runs. A mark need not have it.
    Started {
        token: i64,
        keep_ms: Option<u64>,
        scope: Option<String>,
        key: Option<String>,
    },
    Finished {
        result: Box<RawValue>,
    },
    NotKept {
        reason: String,
    },
}

/// All that every format has in common.
#[derive(Deserialize)]
struct Header {
    format: u32,
}

impl RecordBody {
    fn new(fingerprint: Option<Fingerprint>, state: RunState) -> Self {
        Self { format: FORMAT, fingerprint, state, due_ms: None }
    }

    pub(super) fn due_at(self, due_ms: Option<u64>) -> Self {
        Self { due_ms, ..self }
    }

    pub(super) fn started(
        key: &Key,
        fingerprint: Option<Fingerprint>,
        token: Token,
        keep: Duration,
        due_ms: Option<u64>,
    ) -> Self {
        let keep_ms = keep.as_millis().try_into().ok();
        let mark = |scope, key| {
            let state = RunState::Started { token: token.into(), keep_ms, scope, key };
            Self::new(fingerprint.clone(), state).due_at(due_ms)
        };
        let named = mark(Some(key.scope.to_string()), Some(key.key.to_string()));
        if named.encode().len() <= SMALL_RECORD_BYTES { named } else { mark(None, None) }
    }

    /// The body for work that has succeeded. If its result cannot be kept, the error says so,
    /// and the body still marks the key as done.
    pub(crate) fn finished(
        key: &Key,
        fingerprint: Option<Fingerprint>,
        result: &(impl Serialize + ?Sized),
    ) -> (Self, Result<()>) {
        let reason = match serde_json::value::to_raw_value(result) {
            Ok(result) if result.get().len() <= MAX_RESULT_BYTES => {
                return (Self::new(fingerprint, RunState::Finished { result }), Ok(()));
            }
            Ok(result) => format!(
                "its JSON has {} bytes, and the limit is {MAX_RESULT_BYTES}",
                result.get().len()
            ),
            Err(error) => format!("it cannot be written as JSON: {error}"),
        };
        let (body, error) = Self::not_kept(key, fingerprint, reason);
        (body, Err(error))
    }

    pub(super) fn not_kept(
        key: &Key,
        fingerprint: Option<Fingerprint>,
        mut reason: String,
    ) -> (Self, Error) {
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        let error = not_kept(key, &reason);
        (Self::new(fingerprint, RunState::NotKept { reason }), error)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        // Numbers, strings and finished JSON always serialise.
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub(crate) fn decode(key: &Key, body: &[u8]) -> Result<Self> {
        if body.is_empty() {
            return Ok(Self::not_kept(key, None, "the store evicted it".to_owned()).0);
        }
        let what = format_args!("the record of {key}");
        match serde_json::from_slice::<Self>(body) {
            Ok(body) if body.format <= FORMAT => Ok(body),
            Ok(Self { format, .. }) => Err(Error::newer_format(what, format, FORMAT)),
            Err(error) => {
                check_format(what, body)?;
                Err(incompatible(format_args!("{what} cannot be read: {error}")))
            }
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.runner().is_none()
    }

    /// The token of the runner that started the work, unless the work has finished.
    pub(super) fn runner(&self) -> Option<i64> {
        match self.state {
            RunState::Started { token, .. } => Some(token),
            RunState::Finished { .. } | RunState::NotKept { .. } => None,
        }
    }

    /// The key that a mark says it is for.
    pub(super) fn key(&self) -> Option<Key> {
        match &self.state {
            RunState::Started { scope: Some(scope), key: Some(key), .. } => {
                Key::new(scope, key).ok()
            }
            _ => None,
        }
    }

    /// How long a mark says that its run's result was to be kept.
    pub(super) fn keep(&self) -> Option<Duration> {
        let RunState::Started { keep_ms, .. } = self.state else { return None };
        keep_ms.map(Duration::from_millis).filter(|keep| check_keep(*keep).is_ok())
    }

    pub(super) fn fingerprint(&self) -> Option<&Fingerprint> {
        self.fingerprint.as_ref()
    }

    /// Passes if either side has none, so that a program can start or stop giving fingerprints.
    pub(super) fn check_fingerprint(&self, key: &Key, ours: Option<&Fingerprint>) -> Result<()> {
        match (self.fingerprint(), ours) {
            (Some(theirs), Some(ours)) if theirs != ours => Err(Error::new(
                ErrorKind::FingerprintMismatch,
                format!("{key} was used for another request: the fingerprints differ"),
            )),
            _ => Ok(()),
        }
    }

    /// The result for a duplicate, or `None` if the work has not finished.
    pub(crate) fn replay<T: DeserializeOwned>(
        &self,
        key: &Key,
        fingerprint: Option<&Fingerprint>,
    ) -> Result<Option<T>> {
        self.check_fingerprint(key, fingerprint)?;
        match &self.state {
            RunState::Started { .. } => Ok(None),
            RunState::NotKept { reason } => Err(not_kept(key, reason)),
            RunState::Finished { result } => {
                serde_json::from_str(result.get()).map(Some).map_err(|error| {
                    incompatible(format_args!(
                        "the work for {key} has run, but its result cannot be read as {}: {error}",
                        std::any::type_name::<T>()
                    ))
                })
            }
        }
    }
}

/// Refuses a body of a newer format, whatever its shape.
pub(super) fn check_format(what: impl Display, body: &[u8]) -> Result<()> {
    match serde_json::from_slice(body) {
        Ok(Header { format }) if format > FORMAT => Err(Error::newer_format(what, format, FORMAT)),
        _ => Ok(()),
    }
}

fn not_kept(key: &Key, reason: &str) -> Error {
    let reason = reason.escape_debug();
    let message = format!("the work for {key} has run, but its result was not kept: {reason}");
    Error::new(ErrorKind::ResultNotKept, message)
}

fn incompatible(message: impl Display) -> Error {
    Error::new(ErrorKind::Incompatible, message.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::proptest;
    use proptest::sample::Index;

    use super::*;
    use crate::once::key::DEFAULT_KEEP;

    const FIXTURE: &str = include_str!("../../tests/fixtures/once-record-v1.jsonl");
    const DUE: Option<u64> = Some(1_798_228_200_000);
    const REQUEST: (&str, u32) = ("account-1", 500);

    fn key() -> Key {
        Key::new("recharge", "payment-7").unwrap()
    }

    fn fingerprint() -> Option<Fingerprint> {
        Some(Fingerprint::of(&REQUEST).unwrap())
    }

    #[test]
    fn the_first_format_still_opens() {
        let bodies: Vec<_> = FIXTURE
            .lines()
            .map(|line| RecordBody::decode(&key(), line.as_bytes()).unwrap())
            .collect();
        let [started, finished, not_kept] = bodies.as_slice() else { panic!("{bodies:?}") };
        let replay =
            |body: &RecordBody| body.replay::<(String, u32)>(&key(), fingerprint().as_ref());
        assert_eq!(started.runner(), Some(1_798_224_600_000_000));
        assert_eq!(replay(started).unwrap(), None);
        assert_eq!(replay(finished).unwrap(), Some(("credited".to_owned(), 1500)));
        assert_eq!(replay(not_kept).unwrap_err().kind(), ErrorKind::ResultNotKept);
    }

    #[test]
    fn keys_and_bodies_are_still_written_as_in_the_first_format() {
        let (body, _) = RecordBody::finished(&key(), fingerprint(), &("credited", 1500));
        assert_eq!(str::from_utf8(&body.encode()).ok(), FIXTURE.lines().nth(1));
        assert_eq!(
            hex::encode(key().digest()),
            "7717926a9de788af8587def8336754e82e2d48d057e3bf9b2308d01a6e9164ea"
        );
    }

    #[test]
    fn a_mark_can_be_found_by_the_start_of_its_body() {
        let mark =
            RecordBody::started(&key(), fingerprint(), Token::ZERO, DEFAULT_KEEP, DUE).encode();
        for body in [str::from_utf8(&mark).unwrap(), FIXTURE.lines().next().unwrap()] {
            assert!(body[..crate::store::RECORD_HEAD_BYTES].contains(MARKER), "{body}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_whatever_its_shape() {
        for body in [r#"{"format":2}"#, r#"{"format":2,"state":{"finished":{"result":1}}}"#] {
            let error = RecordBody::decode(&key(), body.as_bytes()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Incompatible);
            assert!(error.to_string().contains("format version 2"), "{error}");
        }
    }

    #[test]
    fn a_damaged_record_is_an_error() {
        for body in [&b"\xff"[..], b"{}", br#"{"format":1,"state":"new"}"#] {
            assert_eq!(
                RecordBody::decode(&key(), body).unwrap_err().kind(),
                ErrorKind::Incompatible
            );
        }
    }

    #[test]
    fn a_body_that_the_store_evicted_still_marks_the_key_done() {
        let replay = RecordBody::decode(&key(), b"").unwrap().replay::<()>(&key(), None);
        assert_eq!(replay.unwrap_err().kind(), ErrorKind::ResultNotKept);
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_mark_is_small_and_reads_back(scope in "(?s).{1,200}", text in "(?s).{1,400}") {
            let key = Key::new(&scope, &text).unwrap();
            let body = RecordBody::started(&key, fingerprint(), Token::ZERO, DEFAULT_KEEP, DUE).encode();
            let mark = RecordBody::decode(&key, &body).unwrap();
            assert!(body.len() <= SMALL_RECORD_BYTES && mark.runner() == Some(0));
            assert!(mark.key().is_none_or(|named| named.digest() == key.digest()));
        }

        #[test]
        fn a_result_reads_back(result: (String, Vec<i64>, Option<bool>)) {
            let body = RecordBody::finished(&key(), None, &result).0.encode();
            let replay = RecordBody::decode(&key(), &body).unwrap().replay(&key(), None);
            assert_eq!(replay.unwrap(), Some(result));
        }

        #[test]
        fn a_body_that_is_cut_short_or_edited_is_read_or_refused(
            line in 0..3_usize, at: Index, byte: u8, cut: bool,
        ) {
            let mut body = FIXTURE.lines().nth(line).unwrap().as_bytes().to_vec();
            let at = at.index(body.len() - 1) + 1;
            if cut { body.truncate(at) } else { body[at] = byte }
            match RecordBody::decode(&key(), &body) {
                Ok(body) => assert!(!cut && body.runner().is_some() == (line == 0)),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Incompatible),
            }
        }
    }

    #[test]
    fn the_largest_result_fits_in_a_record() {
        let text = "x".repeat(MAX_RESULT_BYTES - 2);
        let (body, kept) = RecordBody::finished(&key(), fingerprint(), &text);
        kept.unwrap();
        assert!(body.encode().len() <= MAX_RECORD_BYTES);
    }

    #[test]
    fn null_and_floats_are_replayed_exactly() {
        let value = (None::<u8>, 1.0715660391465826e-75_f64, u128::MAX);
        let body = RecordBody::finished(&key(), None, &value).0.encode();
        assert_eq!(
            RecordBody::decode(&key(), &body).unwrap().replay(&key(), None).unwrap(),
            Some(value)
        );
        let body = RecordBody::finished(&key(), None, &()).0.encode();
        assert_eq!(
            RecordBody::decode(&key(), &body).unwrap().replay(&key(), None).unwrap(),
            Some(())
        );
    }
}
