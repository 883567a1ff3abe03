//! A child process that cannot outlive its test.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::network;
use crate::wait::{self, PATIENCE};

/// A running program. Dropping it kills the program and its descendants.
pub struct Process {
    pub(super) child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with its output appended to `log`.
    pub fn spawn(mut command: Command, log: &Path) -> Self {
        command.stdin(Stdio::null()).stdout(append_to(log));
        network::place_server(&mut command, log);
        Self::spawn_logging_errors(command, log)
    }

    pub(super) fn spawn_logging_errors(mut command: Command, log: &Path) -> Self {
        command.stderr(append_to(log));
        Self { child: Mutex::new(spawn_mortal(command)), log: log.to_owned() }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// Whether it has yet to exit.
    pub fn is_running(&self) -> bool {
        matches!(self.child.lock().unwrap().try_wait(), Ok(None))
    }

    /// What it has logged so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Ends it and its descendants as `kill -9` does, and waits until they are gone.
    pub fn kill(&self) {
        let family = self.signal_tree(Signal::KILL);
        let _ = self.child.lock().unwrap().wait();
        // PostgreSQL does not start while a backend of its last run has the shared memory.
        block_while(|| family.iter().any(|pid| has_thread_outside(*pid, "ZX")));
    }

    /// Sends it SIGTERM.
    pub fn terminate(&self) {
        let mut child = self.child.lock().unwrap();
        if let Ok(None) = child.try_wait() {
            let _ = kill_process(Pid::from_child(&child), Signal::TERM);
        }
    }

    /// Freezes it and its descendants with SIGSTOP.
    pub fn pause(&self) {
        self.signal_tree(Signal::STOP);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.signal_tree(Signal::CONT);
    }

    /// Waits until `address` takes connections. Panics with the log if it never does.
    pub async fn wait_for_port(&self, address: SocketAddr) {
        let what = fmt::from_fn(|f| write!(f, "a server listens on {address}\n{}", self.log()));
        wait::until(&what, || async {
            assert!(self.is_running(), "the server for {address} exited:\n{}", self.log());
            tokio::net::TcpStream::connect(address).await.is_ok()
        })
        .await;
    }

    /// A process group would not do: each of PostgreSQL's backends leads its own.
    fn signal_tree(&self, signal: Signal) -> Vec<Pid> {
        let mut child = self.child.lock().unwrap();
        // Once it is reaped, its id may be someone else's.
        if !matches!(child.try_wait(), Ok(None)) {
            return Vec::new();
        }
        let root = Pid::from_child(&child);
        // While it is stopped, it can neither fork nor reap. A fork that is under way ends first.
        let _ = kill_process(root, Signal::STOP);
        block_while(|| has_thread_outside(root, "TtZX"));
        let family = family(root);
        for &pid in family.iter().rev() {
            let _ = kill_process(pid, signal);
        }
        family
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn append_to(log: &Path) -> File {
    let file = File::options().create(true).append(true).open(log);
    file.unwrap_or_else(|error| panic!("cannot open {}: {error}", log.display()))
}

/// `root` and its descendants, parents first.
fn family(root: Pid) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").expect("the tests need Linux's /proc");
    let parents: Vec<_> = entries.flatten().filter_map(|it| pid_and_parent(&it.path())).collect();
    let mut family = vec![root];
    let mut next = 0;
    while let Some(&elder) = family.get(next) {
        family.extend(parents.iter().filter(|(_, parent)| *parent == elder).map(|(pid, _)| *pid));
        next += 1;
    }
    family
}

/// `states` are letters of `/proc`: `T` and `t` for stopped, `Z` and `X` for dead.
fn has_thread_outside(pid: Pid, states: &str) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero()));
    let mut found = threads.into_iter().flatten().flatten().filter_map(|it| stat(&it.path(), 0));
    found.any(|state| !states.contains(&state))
}

/// It gives up in silence, since a drop must not panic.
fn block_while(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while condition() && started.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A field of a process or thread, counted from the one after its name.
fn stat(directory: &Path, field: usize) -> Option<String> {
    let stat = fs::read_to_string(directory.join("stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(field).map(str::to_owned)
}

fn pid_and_parent(directory: &Path) -> Option<(Pid, Pid)> {
    let parse = |text: &str| Pid::from_raw(text.parse().ok()?);
    let pid = parse(directory.file_name()?.to_str()?)?;
    Some((pid, parse(&stat(directory, 1)?)?))
}

/// Starts a child that the kernel kills when this process ends.
///
/// The kernel does so when the spawning *thread* ends, so one thread that never ends spawns all.
#[allow(unsafe_code)]
fn spawn_mortal(mut command: Command) -> Child {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        std::thread::spawn(move || {
            for (mut command, reply) in orders {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });

    // SAFETY: the hook makes one system call and does not allocate, so it may run after fork.
    // It runs after the change of user, which would clear the setting.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    let program = command.get_program().to_owned();
    let (reply, result) = mpsc::channel();
    SPAWNER.send((command, reply)).unwrap();
    result.recv().unwrap().unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"))
}
