//! A scratch directory in which to run the command, with no terminal and a bare environment.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, setsid};
use serde_json::Value;
use tempfile::TempDir;
use testkit::wait::PATIENCE;

/// A shell with a child, a grandchild and a timeout(1), which has a group of its own. They all
/// outlast TERM, which the shell notes in `termed`. `ready` appears once all are in `pids`.
const STUBBORN: &str = r#"
trap 'touch termed' TERM
sleeper='trap "" TERM; echo $$ >> pids; exec sleep 120'
echo $$ > pids
sh -c "$sleeper" &
(sh -c "$sleeper" & wait) &
timeout 120 sh -c "$sleeper" &
until [ "$(wc -l < pids)" = 4 ]; do sleep 0.02; done
touch ready
until wait; do :; done
"#;

/// Prints those of `pids` that still run.
const SURVIVORS: &str = r#"
for pid in $(cat pids); do grep -qs '^State:.[^ZX]' /proc/$pid/status && echo $pid; done; true
"#;

pub(crate) struct Host {
    dir: TempDir,
    store: String,
}

/// A `fencepost` process. It is killed on drop.
pub(crate) struct Running {
    child: Child,
    stdout: File,
    stderr: File,
}

#[derive(Debug)]
pub(crate) struct Finished {
    /// `None` if a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Host {
    /// One with a `local:` store of its own.
    pub(crate) fn new() -> Self {
        let mut host = Self::on("");
        host.store = format!("local:{}", host.path("store").display());
        host
    }

    pub(crate) fn on(store: &str) -> Self {
        let host = Self { dir: TempDir::new().unwrap(), store: store.to_owned() };
        host.write("stubborn", STUBBORN);
        host.write("survivors", SURVIVORS);
        host
    }

    /// A program that will lead a session of its own, with every signal at its default.
    pub(crate) fn command(&self, program: &str) -> Command {
        let ours = Path::new(env!("CARGO_BIN_EXE_fencepost")).parent().unwrap();
        let mut command = Command::new(program);
        command.current_dir(&self.dir).env_clear().env("FENCEPOST_SETTINGS", "/dev/null");
        testkit::local::at_home(&mut command, self.dir.path());
        command.env("PATH", format!("{}:/usr/bin:/bin", ours.display()));
        command.env("FENCEPOST_STORE", &self.store);
        // SAFETY: the closure only makes system calls.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(|| {
                for signal in 1..32 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(setsid().map(drop)?)
            });
        }
        command
    }

    /// Starts a line of shell.
    pub(crate) fn shell(&self, line: &str) -> Running {
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        let mut command = self.command("sh");
        command.args(["-c", line]).stdin(Stdio::piped());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        Running { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Starts `fencepost` with these arguments, quoted as for the shell.
    pub(crate) fn start(&self, arguments: &str) -> Running {
        self.shell(&format!("exec fencepost {arguments}"))
    }

    pub(crate) fn call(&self, arguments: &str) -> Finished {
        self.start(arguments).finish()
    }

    /// Starts a command that runs until its stdin is closed, and waits until it does.
    pub(crate) fn hold(&self, arguments: &str) -> Running {
        let running = self.start(&format!("{arguments} -- sh -c 'touch holds.$PPID; exec cat'"));
        self.wait_for(&format!("holds.{}", running.id()));
        running
    }

    /// Starts the stubborn family, and waits until it is complete.
    pub(crate) fn hold_stubbornly(&self, arguments: &str) -> Running {
        let running = self.start(&format!("{arguments} -- sh stubborn"));
        self.wait_for("ready");
        running
    }

    pub(crate) fn survivors(&self) -> String {
        self.shell("sh survivors").finish().stdout
    }

    pub(crate) fn status(&self, arguments: &str) -> Value {
        self.call(&format!("status --json {arguments}")).exits(0).json()
    }

    pub(crate) fn wait_for_waiters(&self, name: &str, count: usize) {
        until("the waiters have queued", || {
            self.status(name)[0]["waiters"].as_array().is_some_and(|all| all.len() == count)
        });
    }

    pub(crate) fn store(&self) -> &str {
        &self.store
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub(crate) fn has(&self, file: &str) -> bool {
        self.path(file).exists()
    }

    /// The lines of a file that may not exist yet.
    pub(crate) fn lines(&self, file: &str) -> Vec<String> {
        fs::read_to_string(self.path(file)).unwrap_or_default().lines().map(String::from).collect()
    }

    /// Writes a shell script that can be run by its path.
    pub(crate) fn script(&self, file: &str, text: &str) {
        // A child of another test could inherit our own descriptor, and make the file busy.
        self.write("script.draft", &format!("#!/bin/sh\n{text}\n"));
        self.shell(&format!("install script.draft {file}")).finish().exits(0);
    }

    pub(crate) fn wait_for(&self, file: &str) {
        until(&format!("{file} exists"), || self.has(file));
    }

    pub(crate) fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// The process id that the command writes there.
    pub(crate) fn pid_in(&self, file: &str) -> u32 {
        until(&format!("{file} has a line"), || self.has(file) && self.read(file).ends_with('\n'));
        self.read(file).trim().parse().unwrap()
    }

    pub(crate) fn write(&self, file: &str, text: &str) {
        fs::write(self.path(file), text).unwrap();
    }
}

impl Running {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        send(self.id(), signal);
    }

    pub(crate) fn feed(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// What it has written to stderr so far.
    pub(crate) fn said(&self) -> String {
        fs::read_to_string(format!("/proc/self/fd/{}", self.stderr.as_raw_fd())).unwrap()
    }

    /// Closes its stdin and waits for its end.
    pub(crate) fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        self.wait()
    }

    pub(crate) fn wait(mut self) -> Finished {
        until("fencepost has ended", || self.has_ended());
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Finished { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn prints(self, stdout: &str) -> Self {
        assert_eq!(self.stdout, stdout, "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "expected {words:?}: {self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says_nothing(self) -> Self {
        assert_eq!(self.stderr, "");
        self
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    pub(crate) fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

pub(crate) fn send(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process.try_into().unwrap()).unwrap(), signal).unwrap();
}

/// Waits until the process has taken every signal that was sent to it.
pub(crate) fn wait_for_delivery(process: u32) {
    until("no signal is pending", || {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        status.contains("ShdPnd:\t0000000000000000")
    });
}

/// The letter that ps(1) shows, such as `T` for stopped.
pub(crate) fn state_of(process: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

#[track_caller]
pub(crate) fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
