//! The default directory, and the one that the environment used to choose.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use testkit::local::{as_unlisted_user, at_home};
use testkit::process::{Talker, run};

use super::super::support::*;
use super::{mode, peer};

struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn in_cron(&self, mut command: Command) -> Command {
        at_home(command.env_remove("FENCEPOST_STORE"), self.0.path());
        command
    }

    fn in_shell(&self, command: Command) -> Command {
        let mut command = self.in_cron(command);
        command.env("XDG_STATE_HOME", self.path("state"));
        command
    }

    async fn cron(&self) -> Talker {
        peer::start(self.in_cron(peer::command(&[])), "local:", LONG).await
    }

    async fn shell(&self) -> Result<Talker, String> {
        peer::try_start(self.in_shell(peer::command(&[])), "local:", LONG).await
    }

    /// A peer whose home is an empty filesystem of its own, mounted with `options`.
    async fn container(&self, options: &str, state: Option<&Path>) -> Result<Talker, String> {
        let script = format!("mount -t tmpfs -o {options} none \"$HOME\" && exec \"$0\" \"$@\"");
        let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &script];
        let mut command = self.in_cron(peer::command(&wrapper));
        // The wrapper makes it root, who needs an entry too.
        fs::write(self.path(".passwd"), format!("root:x:0:0::{}:\n", self.0.path().display()))
            .unwrap();
        command.envs(state.map(|state| ("XDG_STATE_HOME", state)));
        peer::try_start(command, "local:", LONG).await
    }

    /// The exit code of the released command's attempt at `stock`.
    fn released_attempt(&self) -> Option<i32> {
        let mut command = self.in_shell(testkit::released::command());
        command.args(["run", "-n", "stock", "--", "true"]).output().unwrap().status.code()
    }
}

#[tokio::test]
async fn it_is_private_and_the_same_in_any_environment() {
    let user = User::new();
    let holder = user.cron().await;
    assert_eq!(holder.ask("try").await, "held");
    assert_eq!(mode(&user.path(".local/state/fencepost")), 0o700);
    assert_eq!(user.shell().await.unwrap().ask("try").await, "busy");
    let [mut sudo, mut service] = [(); 2].map(|()| user.in_cron(peer::command(&[])));
    sudo.env("HOME", user.path("caller"));
    service.env_remove("HOME");
    for command in [sudo, service] {
        assert_eq!(peer::start(command, "local:", LONG).await.ask("try").await, "busy");
    }
}

#[tokio::test]
async fn a_user_who_is_not_listed_needs_a_home_or_a_path() {
    let user = User::new();
    let [mut with_home, mut without] = [(); 2].map(|()| peer::command(&[]));
    as_unlisted_user(&mut with_home, user.0.path());
    let _holder = peer::holder(with_home, "local:", LONG).await;
    assert!(user.path(".local/state/fencepost/fencepost.db").exists());
    as_unlisted_user(&mut without, user.0.path());
    without.env_remove("HOME");
    let error = peer::try_start(without, "local:", LONG).await.err().unwrap();
    assert!(error.starts_with("Invalid") && error.contains("local:/DIRECTORY"), "{error}");
}

#[tokio::test]
async fn a_new_volume_is_shared_by_containers_and_outlasts_them() {
    let (user, volume) = (User::new(), TempDir::new().unwrap());
    let first = user.container("rw", Some(volume.path())).await.unwrap();
    assert_eq!([first.ask("once paid").await, first.ask("try").await], ["ran", "held"]);
    let second = user.container("rw", Some(volume.path())).await.unwrap();
    assert_eq!([second.ask("once paid").await, second.ask("try").await], ["replayed", "busy"]);
}

#[tokio::test]
async fn records_move_to_a_volume_from_a_home_that_does_not_last() {
    let (user, volume) = (User(TempDir::new_in("/dev/shm").unwrap()), TempDir::new().unwrap());
    let cron = user.cron().await;
    assert_eq!(cron.ask("once paid").await, "ran");
    let mut command = user.in_cron(peer::command(&[]));
    command.env("XDG_STATE_HOME", volume.path());
    let _holder = peer::holder(command, "local:", LONG).await;
    assert_eq!(cron.ask("try").await, "busy");
    let stranger = User::new();
    let next = stranger.container("rw", Some(volume.path())).await.unwrap();
    assert_eq!(next.ask("once paid").await, "replayed");
}

#[tokio::test]
async fn with_a_read_only_home_the_environment_names_the_directory() {
    let (user, volume) = (User::new(), TempDir::new().unwrap());
    let holder = user.container("ro", Some(volume.path())).await.unwrap();
    assert_eq!(holder.ask("try").await, "held");
    assert_eq!(user.container("ro", Some(volume.path())).await.unwrap().ask("try").await, "busy");
    let error = user.container("ro", None).await.err().unwrap();
    assert!(error.starts_with("Refused") && error.contains("local:/DIRECTORY"), "{error}");
}

#[tokio::test]
async fn but_only_one_at_a_time() {
    let user = User::new();
    // Not even root can make a directory in this home.
    fs::write(user.path(".local"), "").unwrap();
    let first = user.shell().await.unwrap();
    let elsewhere = || {
        let mut command = user.in_cron(peer::command(&[]));
        command.env("HOME", user.path("elsewhere"));
        peer::try_start(command, "local:", LONG)
    };
    let error = elsewhere().await.err().unwrap();
    assert!(error.starts_with("Refused") && error.contains("another process"), "{error}");
    first.kill();
    elsewhere().await.unwrap();
}

#[tokio::test]
async fn records_of_both_directories_are_kept() {
    let user = User::new();
    let former = format!("local:{}", user.path("state/fencepost").display());
    let idle = peer::start(peer::command(&[]), &former, LONG).await;
    let cron = user.cron().await;
    assert_eq!([idle.ask("once first").await, cron.ask("once second").await], ["ran", "ran"]);

    let shells = try_join_all((0..3).map(|_| user.shell())).await.unwrap();
    assert_eq!(cron.ask("try").await, "held");
    for client in shells.iter().chain([&idle, &cron]) {
        assert_eq!(client.ask("once first").await, "replayed");
        assert_eq!(client.ask("once second").await, "replayed");
    }
    assert_eq!(idle.ask("try").await, "busy");
    fs::remove_dir_all(user.path("state")).unwrap();
    assert_eq!(user.cron().await.ask("once first").await, "replayed");
}

#[tokio::test]
#[ignore = "needs the released command: run scripts/test"]
async fn a_released_client_that_comes_later_finds_our_locks() {
    for has_run_before in [false, true] {
        let user = User::new();
        if has_run_before {
            run(user.in_shell(testkit::released::command()).args(["once", "paid", "--", "true"]));
        }
        let holder = user.shell().await.unwrap();
        assert_eq!(holder.ask("try").await, "held");
        assert_eq!(user.released_attempt(), Some(75));
        assert_eq!(user.cron().await.ask("try").await, "busy");
        let mut once = user.in_cron(testkit::released::command());
        let output = run(once.args(["once", "paid", "--", "echo", "ran"]));
        assert_eq!(output.is_empty(), has_run_before);
    }
}

#[tokio::test]
#[ignore = "needs the released command: run scripts/test"]
async fn a_released_holder_in_the_only_directory_is_joined_there() {
    let user = User::new();
    let _holder = peer::released_holder(user.in_shell(testkit::released::command())).await;
    assert_eq!(user.shell().await.unwrap().ask("try").await, "busy");
    assert_eq!(user.cron().await.ask("try").await, "busy");
}

#[tokio::test]
#[ignore = "needs the released command: run scripts/test"]
async fn a_released_holder_in_a_second_directory_is_not_passed() {
    let user = User::new();
    let cron = user.cron().await;
    let holder = peer::released_holder(user.in_shell(testkit::released::command())).await;
    let error = user.shell().await.err().unwrap();
    assert!(error.starts_with("Unreachable") && error.contains("still held"), "{error}");
    holder.send("");
    wait::until("it has ended", || async { !holder.is_running() }).await;
    assert_eq!(cron.ask("try").await, "held");
    assert_eq!(user.shell().await.unwrap().ask("try").await, "busy");
}
