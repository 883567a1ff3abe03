//! A child that takes orders and answers, a line at a time.

use std::io::{BufRead, BufReader, Write};
use std::ops::Deref;
use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::StreamExt;
use tempfile::NamedTempFile;
use tokio::sync::{Mutex, mpsc};

use super::Process;
use crate::wait::PATIENCE;

/// A [`Process`] whose standard input and output are lines. Its log is its standard error.
pub struct Talker {
    process: Process,
    lines: Mutex<mpsc::UnboundedReceiver<String>>,
    _log: NamedTempFile,
}

impl Talker {
    /// Starts `command`.
    pub fn spawn(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let process = Process::spawn_logging_errors(command, log.path());
        let output = process.child.lock().unwrap().stdout.take().unwrap();
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).all(|it| sender.send(it).is_ok())
        });
        Self { process, lines: Mutex::new(lines), _log: log }
    }

    /// Writes one line to it.
    pub fn send(&self, line: &str) {
        let written = {
            let mut child = self.process.child.lock().unwrap();
            child.stdin.as_mut().map(|input| writeln!(input, "{line}"))
        };
        assert!(matches!(written, Some(Ok(()))), "the child missed {line:?}:\n{}", self.log());
    }

    /// Its next line, if one comes in time. Panics if its output has ended.
    pub async fn line_within(&self, limit: Duration) -> Option<String> {
        let line = tokio::time::timeout(limit, async { self.lines.lock().await.recv().await });
        Some(line.await.ok()?.unwrap_or_else(|| panic!("the child ended:\n{}", self.log())))
    }

    /// Its next line.
    pub async fn line(&self) -> String {
        let line = self.line_within(PATIENCE).await;
        line.unwrap_or_else(|| panic!("the child said nothing for {PATIENCE:?}:\n{}", self.log()))
    }

    /// The lines that it has written and that nobody has read.
    pub fn lines_so_far(&self) -> Vec<String> {
        let mut lines = self.lines.try_lock().expect("another task is reading its lines");
        std::iter::from_fn(|| lines.try_recv().ok()).collect()
    }

    /// Waits until its output ends, and returns every line that nobody has read.
    pub async fn all_lines(&self) -> Vec<String> {
        let mut lines = self.lines.lock().await;
        futures_util::stream::poll_fn(|context| lines.poll_recv(context)).collect().await
    }

    /// Kills it, and returns every line that nobody has read.
    pub async fn kill_and_read(self) -> Vec<String> {
        self.kill();
        self.all_lines().await
    }

    /// Sends a line and returns the next one it writes.
    pub async fn ask(&self, line: &str) -> String {
        self.send(line);
        self.line().await
    }

    /// Asserts that its next line is `expected`.
    pub async fn expect(&self, expected: &str) {
        assert_eq!(self.line().await, expected, "the child's log:\n{}", self.log());
    }
}

impl Deref for Talker {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
