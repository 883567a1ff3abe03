//! Hearing signals, and the few changes to their handling that need `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::task::Poll;
use std::{mem, ptr};

use rustix::process::{Pid, Signal, kill_current_process_group};
use tokio::signal::unix::{self, SignalKind};

/// Those that ask a process to end. They end a wait, and are passed on to a running command.
pub(crate) const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

/// The signals that we catch. Each is kept until it is asked for.
pub(crate) struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Starts to catch HUP, INT, QUIT and TERM.
    pub(crate) fn ending() -> io::Result<Self> {
        let mut signals = Self(Vec::new());
        signals.catch(&ENDING)?;
        Ok(signals)
    }

    /// One that was ignored when we started, as under nohup(1), stays so for us and the command.
    pub(crate) fn catch(&mut self, signals: &[Signal]) -> io::Result<()> {
        for &signal in signals {
            let needed = [Signal::CHILD, Signal::CONT].contains(&signal);
            if needed || exchange(signal, None).sa_sigaction != libc::SIG_IGN {
                self.0.push((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
            }
        }
        Ok(())
    }

    /// The next signal. Of several, the one that was first to be caught here comes first.
    pub(crate) async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let arrived = self.0.iter_mut().find_map(|(signal, stream)| {
                (stream.poll_recv(context) == Poll::Ready(Some(()))).then_some(*signal)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// A signal that has already come.
    pub(crate) async fn pending(&mut self) -> Option<Signal> {
        tokio::select! {
            biased;
            signal = self.next() => Some(signal),
            // It lets the runtime read what the handlers have written.
            () = tokio::task::yield_now() => None,
        }
    }
}

/// Whom [`raise_default`] signals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    OnlyUs,
    /// Also the script or pipeline that we are part of, as the terminal would have.
    OurGroup,
}

/// Lets a signal do to us what it does by default. After a stop, this returns once we continue.
pub(crate) fn raise_default(signal: Signal, target: Target) {
    let before = exchange(signal, Some(&action(libc::SIG_IGN)));
    if target == Target::OurGroup {
        let _ = kill_current_process_group(signal);
    }
    exchange(signal, Some(&action(libc::SIG_DFL)));
    // SAFETY: it takes no pointer. Unlike kill(2), it takes effect before it returns.
    unsafe { libc::raise(signal.as_raw()) };
    exchange(signal, Some(&before));
}

/// Whether our parent left PIPE ignored, as systemd does. Rust hides that, and resets it for children.
static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls it before `main`, and it needs nothing of Rust's runtime.
#[cfg(target_os = "linux")]
#[unsafe(link_section = ".init_array")]
#[used]
static NOTE_PIPE: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_WAS_IGNORED.store(exchange(Signal::PIPE, None).sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    note
};

/// For a child between fork and exec.
pub(crate) fn restore_pipe() {
    if PIPE_WAS_IGNORED.load(Relaxed) {
        ignore(Signal::PIPE);
    }
}

pub(crate) fn ignore(signal: Signal) {
    exchange(signal, Some(&action(libc::SIG_IGN)));
}

/// Makes a write past `ulimit -f` fail as on a full disk. The command does not inherit a handler,
/// as it would an ignored signal.
pub(crate) fn survive_file_size_limit() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    if exchange(Signal::XFSZ, None).sa_sigaction != libc::SIG_IGN {
        exchange(Signal::XFSZ, Some(&action(do_nothing as *const () as libc::sighandler_t)));
    }
}

/// The byte that [`report_term_from`] writes.
pub(crate) const TERM_REPORT: u8 = b'T';

/// From now on TERM does nothing, but one from `sender` is reported on the socket that is stdin.
pub(crate) fn report_term_from(sender: Pid) {
    static SENDER: AtomicI32 = AtomicI32::new(0);
    extern "C" fn report(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the system passes a valid `info`, and a handler may call write(2).
        unsafe {
            if (*info).si_pid() == SENDER.load(Relaxed) {
                libc::write(libc::STDIN_FILENO, [TERM_REPORT].as_ptr().cast(), 1);
            }
        }
    }
    SENDER.store(sender.as_raw_pid(), Relaxed);
    let mut action = action(report as *const () as libc::sighandler_t);
    action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
    exchange(Signal::TERM, Some(&action));
}

/// Makes a call on the terminal that TTOU would stop in the background. Safe after a fork.
pub(crate) fn with_ttou_blocked<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: a signal set is plain data, and every pointer is to a live local.
    let before = unsafe {
        let (mut only_ttou, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut only_ttou);
        libc::sigaddset(&mut only_ttou, libc::SIGTTOU);
        libc::pthread_sigmask(libc::SIG_BLOCK, &only_ttou, &mut before);
        before
    };
    let outcome = call();
    // SAFETY: it restores the set that was read above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    outcome
}

fn action(handler: libc::sighandler_t) -> libc::sigaction {
    // SAFETY: all zeroes is a valid action, with no flags and an empty mask.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    action.sa_sigaction = handler;
    action
}

/// Returns a signal's action, and sets a new one if it is given.
fn exchange(signal: Signal, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(libc::SIG_DFL);
    // SAFETY: both pointers are valid, and any handler in `new` is safe to run at any moment.
    unsafe { libc::sigaction(signal.as_raw(), new.map_or(ptr::null(), ptr::from_ref), &mut old) };
    old
}
