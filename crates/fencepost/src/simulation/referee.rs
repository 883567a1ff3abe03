//! Sees every guard and the store itself, and panics with the seed when a promise is broken.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::arrivals::{Arrivals, Asking};
use super::oracle::may_hold_together;
use super::{CLIENTS, STORM, TASKS_PER_CLIENT, Tally};
use crate::base::sync::lock;
use crate::base::ticket::Kind;
use crate::once::{Attempt, Once, State};
use crate::{Client, Held, Token};

pub(super) struct Referee {
    seed: u64,
    started: Instant,
    /// A client with a perfect link.
    pub onlooker: Client,
    pub arrivals: Arc<Arrivals>,
    /// The tasks that have had their turn after the faults.
    served: Cell<usize>,
    names: RefCell<BTreeMap<String, History>>,
    tally: Arc<Mutex<Tally>>,
}

#[derive(Default)]
struct History {
    valid: Vec<(Kind, Held)>,
    ended: Vec<Held>,
    last_exclusive: Option<Token>,
    /// For a run-once key, the result that a caller has been given.
    result: Option<u64>,
    /// Whether a run has started and not failed.
    unsettled: bool,
    /// The runs that have started, less those whose failure the store has confirmed.
    open_runs: u32,
}

/// The run-once key whose callers retry an interrupted run. Those of the others refuse to.
pub(super) const RETRIED: &str = "retried";
pub(super) const KEYS: [&str; 3] = [RETRIED, "refused 1", "refused 2"];

pub(super) fn once(client: &Client, key: &str) -> Once {
    client.once("simulation", key)
}

impl History {
    fn kinds(&self) -> Vec<Kind> {
        self.valid.iter().map(|(kind, _)| *kind).collect()
    }

    fn set_aside_ended(&mut self) {
        let ended = self.valid.extract_if(.., |(_, held)| held.check().is_err());
        self.ended.extend(ended.map(|(_, held)| held));
    }
}

impl Referee {
    pub(super) fn new(seed: u64, onlooker: Client, tally: &Arc<Mutex<Tally>>) -> Self {
        let (names, arrivals, served) = Default::default();
        Self {
            seed,
            started: Instant::now(),
            onlooker,
            arrivals,
            served,
            names,
            tally: tally.clone(),
        }
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        lock(&self.tally)
    }

    pub(super) fn is_stormy(&self) -> bool {
        self.started.elapsed() < STORM
    }

    #[track_caller]
    pub(super) fn require(&self, kept: bool, fault: impl Display) {
        assert!(kept, "FENCEPOST_SEED={}, at {:?}: {fault}", self.seed, self.started.elapsed());
    }

    pub(super) fn granted(&self, kind: Kind, held: &Held) {
        self.tally().grants += 1;
        self.require(held.check().is_ok(), format_args!("{held:?} was handed over lost"));
        let mut history = self.history(held.full_name().as_str());
        history.set_aside_ended();
        history.valid.push((kind, held.clone()));
        self.require(
            may_hold_together(&history.kinds()),
            format_args!("overlap: {:?}", history.valid),
        );
        if kind.is_exclusive() {
            let last = history.last_exclusive.replace(held.token());
            self.require(last < Some(held.token()), format_args!("{held:?} follows {last:?}"));
        }
    }

    /// Whoever was queued before this holder asked must be able to hold beside it.
    pub(super) fn require_order(&self, asking: &Asking<'_>, held: &Held) {
        let ahead = asking.still_ahead();
        self.tally().grants_behind_others += u64::from(asking.found_others_waiting);
        let mut kinds = self.history(held.full_name().as_str()).kinds();
        kinds.extend(ahead.iter().map(|ask| ask.kind));
        self.require(may_hold_together(&kinds), format_args!("{held:?} overtook {ahead:?}"));
    }

    pub(super) fn served(&self) {
        self.served.update(|served| served + 1);
    }

    pub(super) fn all_are_served(&self) -> bool {
        self.served.get() == CLIENTS * TASKS_PER_CLIENT
    }

    /// The work of a run-once key is about to run.
    pub(super) fn running(&self, key: &str, attempt: &Attempt) {
        self.tally().runs += 1;
        self.granted(Kind::Mutex, attempt);
        let mut history = self.history(key);
        self.require(history.result.is_none(), format_args!("{key} ran after it was recorded"));
        let told = attempt.after_interruption() || !history.unsettled;
        self.require(told, format_args!("{key} ran with no word of an interrupted run"));
        let may_run = key == RETRIED || !attempt.after_interruption();
        self.require(may_run, format_args!("{key} ran again, though its caller refuses to"));
        history.unsettled = true;
        history.open_runs += 1;
    }

    /// The work failed, which settles only its own run.
    pub(super) fn failed(&self, key: &str, attempt: &Attempt) {
        self.history(key).unsettled = attempt.after_interruption();
    }

    pub(super) fn failure_confirmed(&self, key: &str) {
        self.history(key).open_runs -= 1;
    }

    /// Once every message has arrived, a key counts as interrupted only if work under it was.
    pub(super) async fn require_no_false_interruption(&self) {
        for key in KEYS.into_iter().filter(|key| *key != RETRIED) {
            let state = once(&self.onlooker, key).record().await.unwrap().map(|it| it.state());
            let is_true = state != Some(State::Interrupted) || self.history(key).open_runs > 0;
            self.require(is_true, format_args!("{key} is interrupted, but no work was"));
        }
    }

    /// A caller has learnt that this is the key's result.
    pub(super) fn recorded(&self, key: &str, result: u64) {
        let first = *self.history(key).result.get_or_insert(result);
        self.require(first == result, format_args!("{key} gave {first}, then {result}"));
    }

    /// Keeps checking that the store has every guard that is valid, and that none comes back.
    pub(super) async fn watch(&self) {
        loop {
            sleep(Duration::from_millis(100)).await;
            if let Some(fault) = self.arrivals.needless_rejoin() {
                self.require(false, fault);
            }
            let mut valid = Vec::new();
            for history in self.names.borrow_mut().values_mut() {
                let revived = history.ended.iter().rev().take(4).find(|held| held.check().is_ok());
                self.require(revived.is_none(), format_args!("{revived:?} was lost before"));
                history.set_aside_ended();
                valid.extend(history.valid.iter().map(|(_, held)| held.clone()));
            }
            if valid.is_empty() {
                continue;
            }
            let statuses = self.onlooker.list("").await.unwrap();
            for held in valid.into_iter().filter(|held| held.check().is_ok()) {
                let mut holders = statuses.iter().flat_map(|status| &status.holders);
                let stored = holders.any(|holder| holder.token == Some(held.token()));
                self.require(stored, format_args!("{held:?} is valid, but the store lacks it"));
            }
        }
    }

    pub(super) async fn require_nothing_left(&self) {
        let left = self.onlooker.list("").await.unwrap();
        self.require(left.is_empty(), format_args!("tickets are left: {left:?}"));
    }

    fn history(&self, name: &str) -> RefMut<'_, History> {
        RefMut::map(self.names.borrow_mut(), |names| names.entry(name.to_owned()).or_default())
    }
}
