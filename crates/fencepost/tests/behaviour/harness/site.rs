//! One kind of deployment: shared by its cases, and stopped after the last.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};

use testkit::deployment::Deployment;
use testkit::stores::{Recipe, STORES, Store};

use super::case::{Case, Need, Turn};
use super::env::Env;
use super::{memory, trial};

const FEATURES: &[(&str, bool)] = &[
    ("local", cfg!(feature = "local")),
    ("mysql", cfg!(feature = "mysql")),
    ("postgres", cfg!(feature = "postgres")),
    ("redis", cfg!(feature = "redis")),
    ("zookeeper", cfg!(feature = "zookeeper")),
];

pub(super) struct Site {
    /// None for `memory:`.
    store: Option<&'static Store>,
    recipe: Recipe,
    /// A failure to start is kept, so that it is not waited for by every case in turn.
    running: Mutex<Option<Result<Arc<dyn Deployment>, String>>>,
    /// How many cases of each turn have yet to finish.
    pending: Mutex<BTreeMap<Turn, usize>>,
    finished: Condvar,
    alone: Mutex<()>,
}

impl Site {
    /// Those of every store that is not known to be compiled out, or of `FENCEPOST_TEST_STORE`.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let only = std::env::var("FENCEPOST_TEST_STORE").ok().map(|it| Store::named(&it).feature);
        let stores = STORES.iter().filter(move |store| {
            !FEATURES.contains(&(store.feature, false)) && only.is_none_or(|it| it == store.feature)
        });
        let sites = stores.flat_map(|store| store.recipes.iter().map(move |it| (Some(store), *it)));
        sites.chain(only.is_none().then_some((None, memory::RECIPE))).map(|(store, recipe)| {
            let (running, pending, finished, alone) = Default::default();
            Self { store, recipe, running, pending, finished, alone }
        })
    }

    pub(super) fn name(&self) -> &'static str {
        self.recipe.name
    }

    pub(super) fn name_of(&self, case: Case) -> String {
        format!("{}::{}", self.name(), case.name())
    }

    pub(super) fn is_server(&self) -> bool {
        self.store.is_some_and(|store| store.has_server)
    }

    /// Why this case cannot run here.
    pub(super) fn cannot_meet(&self, case: Case) -> Option<&'static str> {
        match case.need {
            _ if case.detaches && self.store.is_some_and(|store| store.has_sessions) => {
                Some("its locks end with their session, and cannot be detached")
            }
            Need::Link if !self.recipe.proxyable => {
                Some("no proxy can cut a client off (`outages` and frozen clients stand in)")
            }
            Need::Processes | Need::Untouched if self.store.is_none() => {
                Some("no other process can reach it")
            }
            Need::Server if !self.is_server() => Some("it runs on its clients' clock"),
            _ => None,
        }
    }

    /// Announces a case that will be run. Cases must be started in the order of their turns.
    pub(super) fn expect(&self, need: Need) {
        *self.pending.lock().unwrap().entry(need.turn()).or_default() += 1;
    }

    pub(super) fn is_expecting(&self) -> bool {
        !self.pending.lock().unwrap().is_empty()
    }

    pub(super) fn run(&self, case: Case) -> Result<(), String> {
        // Without a server, a store for each case costs nothing.
        if !self.is_server() {
            return self.play(case, || self.start());
        }
        let turn = case.need.turn();
        let earlier = |pending: &mut BTreeMap<_, _>| pending.range(..turn).any(|(_, n)| *n > 0);
        drop(self.finished.wait_while(self.pending.lock().unwrap(), earlier));
        let alone = (turn != Turn::Together).then(|| self.alone.lock().unwrap());

        let outcome = self.shared().and_then(|deployment| self.play(case, || deployment.clone()));

        let mut pending = self.pending.lock().unwrap();
        pending.entry(turn).and_modify(|count| *count -= 1);
        let may_be_stopped = outcome.is_err() && case.need == Need::Outage;
        if may_be_stopped || pending.values().all(|count| *count == 0) {
            self.running.lock().unwrap().take();
        }
        drop((pending, alone));
        self.finished.notify_all();
        outcome
    }

    /// The deployment that its cases share, which is started if it has to be.
    pub(super) fn shared(&self) -> Result<Arc<dyn Deployment>, String> {
        let start = || trial::catch(|| self.start());
        let running = self.running.lock().unwrap().get_or_insert_with(start).clone();
        running.map_err(|cause| format!("{} did not start: {cause}", self.name()))
    }

    fn start(&self) -> Arc<dyn Deployment> {
        trial::runtime().block_on((self.recipe.start)()).into()
    }

    fn play(
        &self,
        case: Case,
        deployment: impl Fn() -> Arc<dyn Deployment> + Sync,
    ) -> Result<(), String> {
        let env = |it| Env::new(deployment(), (self.store, self.recipe), case.need, it);
        trial::play(&self.name_of(case), case, env)
    }
}
