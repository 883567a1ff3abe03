//! Sees every guard and the store itself, and panics with the seed when a promise is broken.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::arrivals::{Arrivals, Asking, Wanted};
use super::link::Link;
use super::oracle::may_hold_together;
use super::{CLIENTS, STORM, TASKS_PER_CLIENT, Tally};
use crate::base::sync::lock;
use crate::base::ticket::Kind;
use crate::once::{Attempt, Once, State};
use crate::{Client, Held, MemoryStore, Token};

pub(super) struct Referee {
    seed: u64,
    started: Instant,
    /// A client with a perfect link.
    pub onlooker: Client,
    store: MemoryStore,
    pub arrivals: Arc<Arrivals>,
    pub links: [Arc<Link>; CLIENTS],
    /// The tasks that have had their turn after the faults.
    served: Cell<usize>,
    names: RefCell<BTreeMap<String, History>>,
    tally: Tally,
}

#[derive(Default)]
struct History {
    /// Each with its number of permits.
    valid: Vec<(Kind, usize, Held)>,
    /// Locks that no client renews, and until when the store must keep each.
    detached: BTreeMap<Token, (Kind, usize, Instant)>,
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
        let guards = self.valid.iter().map(|&(kind, permits, _)| (kind, permits));
        let detached = self.detached.values().map(|&(kind, permits, _)| (kind, permits));
        guards.chain(detached).flat_map(|(kind, permits)| repeat_n(kind, permits)).collect()
    }

    fn set_aside_ended(&mut self) {
        let ended = self.valid.extract_if(.., |(.., held)| held.check().is_err());
        self.ended.extend(ended.map(|(.., held)| held));
        self.detached.retain(|_, (.., until)| Instant::now() < *until);
    }
}

impl Referee {
    pub(super) async fn new(
        seed: u64,
        store: MemoryStore,
        links: [Arc<Link>; CLIENTS],
        tally: &Tally,
    ) -> Self {
        let (names, arrivals, served) = Default::default();
        Self {
            seed,
            started: Instant::now(),
            onlooker: Client::connect(store.url()).await.unwrap(),
            store,
            arrivals,
            links,
            served,
            names,
            tally: tally.clone(),
        }
    }

    pub(super) fn count(&self, case: &'static str) {
        self.count_if(true, case);
    }

    pub(super) fn count_if(&self, came_up: bool, case: &'static str) {
        *lock(&self.tally).entry(case).or_default() += u64::from(came_up);
    }

    pub(super) fn is_stormy(&self) -> bool {
        self.started.elapsed() < STORM
    }

    #[track_caller]
    pub(super) fn require(&self, kept: bool, fault: impl Display) {
        assert!(kept, "FENCEPOST_SEED={}, at {:?}: {fault}", self.seed, self.started.elapsed());
    }

    pub(super) fn granted(&self, kind: Kind, permits: usize, held: &Held) {
        self.count("grants");
        self.count_if(permits > 1, "grants of several permits");
        let mut history = self.admit(kind, permits, held);
        if kind.is_exclusive() {
            let last = history.last_exclusive.replace(held.token());
            self.require(last < Some(held.token()), format_args!("{held:?} follows {last:?}"));
        }
    }

    pub(super) fn resumed(&self, kind: Kind, permits: usize, held: &Held, token: Token) {
        self.count("resumptions");
        let last = self.admit(kind, permits, held).last_exclusive;
        let is_unbroken = held.token() == token && last <= Some(token);
        self.require(is_unbroken, format_args!("{held:?} resumes {token}, after {last:?}"));
    }

    fn admit(&self, kind: Kind, permits: usize, held: &Held) -> RefMut<'_, History> {
        self.require(held.check().is_ok(), format_args!("{held:?} was handed over lost"));
        let mut history = self.history(held.full_name().as_str());
        history.set_aside_ended();
        history.valid.push((kind, permits, held.clone()));
        let overlap = format_args!("overlap: {:?}, {:?}", history.valid, history.detached);
        self.require(may_hold_together(&history.kinds()), overlap);
        history
    }

    /// The store has confirmed that it keeps a detached lock until then.
    pub(super) fn detached(&self, wanted: Wanted, token: Token, until: Instant) {
        let mut history = self.history(wanted.name);
        let kept = history.detached.entry(token).or_insert((wanted.kind, wanted.permits, until));
        kept.2 = kept.2.max(until);
    }

    /// Someone is about to resume it, which ends that promise. Gives how long it had left.
    pub(super) fn resuming(&self, name: &str, token: Token) -> Duration {
        let kept = self.history(name).detached.remove(&token);
        kept.map_or(Duration::ZERO, |(.., until)| until.duration_since(Instant::now()))
    }

    /// A guard was lost just now, though nobody broke it and it had no end of its own. If every
    /// message has arrived, that takes a store whose answer came too late.
    pub(super) fn require_needful_loss(&self, client: usize, held: &Held) {
        let link = &self.links[client];
        let was_answered = link.is_reliable() && link.has_renewed(held.token());
        let needless = link.is_perfect() || (was_answered && !link.is_too_slow());
        self.require(!needless, format_args!("{held:?} was lost, though it was answered in time"));
    }

    /// Whoever was queued before this holder asked must be able to hold beside it.
    pub(super) fn require_order(&self, asking: &Asking<'_>, held: &Held) {
        let ahead = asking.still_ahead();
        self.count_if(asking.found_others_waiting, "grants behind others");
        let mut kinds = self.history(held.full_name().as_str()).kinds();
        kinds.extend(ahead.iter().flat_map(|ask| repeat_n(ask.wanted.kind, ask.wanted.permits)));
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
        self.count("runs");
        self.granted(Kind::Mutex, 1, attempt);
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
            if let Some(fault) = self.arrivals.fault() {
                self.require(false, fault);
            }
            let overlooked = self.links.iter().find_map(|link| link.overlooked_grant());
            self.require(overlooked.is_none(), format_args!("{overlooked:?} holds unawares"));
            for (name, history) in self.names.borrow_mut().iter_mut() {
                let revived = history.ended.iter().rev().take(4).find(|held| held.check().is_ok());
                self.require(revived.is_none(), format_args!("{revived:?} was lost before"));
                history.set_aside_ended();
                self.require_stored(name, history);
            }
        }
    }

    fn require_stored(&self, name: &str, history: &History) {
        if history.valid.is_empty() && history.detached.is_empty() {
            return;
        }
        let stored = self.store.tokens_of(name);
        let guards = history.valid.iter().map(|(.., held)| held.token());
        for token in guards.chain(history.detached.keys().copied()) {
            let fault = format_args!("{name} is held with {token}, but the store lacks it");
            self.require(stored.contains(&token), fault);
        }
        let (valid, stored) = (history.kinds().len(), stored.len());
        self.require(valid <= stored, format_args!("{name} has {valid} holders, {stored} stored"));
    }

    pub(super) async fn require_nothing_left(&self) {
        let left = self.onlooker.list("").await.unwrap();
        self.require(left.is_empty(), format_args!("tickets are left: {left:?}"));
    }

    fn history(&self, name: &str) -> RefMut<'_, History> {
        RefMut::map(self.names.borrow_mut(), |names| names.entry(name.to_owned()).or_default())
    }
}
