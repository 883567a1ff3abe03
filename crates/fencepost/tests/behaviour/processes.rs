//! Clients in other processes: this program, started again as a child.

use std::process::{Command, ExitCode};

use fencepost::Token;
use testkit::process::{Talker, skew_clock};

use crate::harness::prelude::*;

pub(crate) const CHILD_URL: &str = "FENCEPOST_BEHAVIOUR_CHILD_URL";

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(eight_processes_start_together_on_an_empty_store).needs(Need::Untouched),
        case!(a_killed_holder_frees_its_lock).needs(Need::Processes),
        case!(a_stopped_holder_finds_its_guard_lost).needs(Need::Processes),
        case!(a_clients_wall_clock_decides_nothing).needs(Need::Server),
    ]
}

/// Obeys `connect NAMESPACE SECONDS`, `lock`, `try`, `check` and `release`.
#[tokio::main(worker_threads = 1)]
pub(crate) async fn child(url: &str) -> ExitCode {
    let (mut mutex, mut guard) = (None, None::<Guard>);
    println!("started");
    for line in std::io::stdin().lines().map_while(Result::ok) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["connect", namespace, lease] => {
                let builder = Client::builder(url).namespace(namespace);
                let client = builder.lease(secs(lease.parse().unwrap())).connect().await;
                mutex = Some(client.unwrap().mutex(NAME));
                println!("connected");
            }
            ["lock"] => {
                println!("{}", guard.insert(mutex.as_ref().unwrap().lock().await.unwrap()).token());
            }
            ["try"] => println!("{}", mutex.as_ref().unwrap().try_lock().await.unwrap().is_some()),
            ["check"] => println!("{}", guard.as_ref().unwrap().check().is_ok()),
            ["release"] => println!("{}", guard.take().unwrap().release().await.is_ok()),
            _ => return ExitCode::FAILURE,
        }
    }
    ExitCode::SUCCESS
}

fn command(env: &Env) -> Command {
    // Unlike the program's path, this still works after a rebuild has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.env(CHILD_URL, env.url());
    command
}

async fn connected(env: &Env, command: Command) -> Talker {
    let child = Talker::spawn(command);
    child.expect("started").await;
    child.send(&format!("connect {} {}", env.namespace(), SHORT.as_secs()));
    child.expect("connected").await;
    mostly_waits();
    child
}

async fn lock(child: &Talker) -> Token {
    child.ask("lock").await.parse().unwrap()
}

async fn eight_processes_start_together_on_an_empty_store(env: Env) {
    let children = [(); 8].map(|()| Talker::spawn(command(&env)));
    for child in &children {
        child.expect("started").await;
    }
    for child in &children {
        child.send(&format!("connect {} {}\nlock\nrelease", env.namespace(), LONG.as_secs()));
    }
    let mut tokens = std::collections::BTreeSet::new();
    for child in &children {
        child.expect("connected").await;
        tokens.insert(child.line().await);
        child.expect("true").await;
    }
    assert_eq!(tokens.len(), children.len());
}

async fn a_killed_holder_frees_its_lock(env: Env) {
    let child = connected(&env, command(&env)).await;
    let token = lock(&child).await;
    let waiter = env.enqueue(env.lock(env.observer().await)).await;
    assert_eq!(env.status().await.holders[0].pid, Some(child.id()));
    child.kill();
    assert!(waiter.granted().await.token() > token);
}

async fn a_stopped_holder_finds_its_guard_lost(env: Env) {
    let child = connected(&env, command(&env)).await;
    let token = lock(&child).await;
    let waiter = env.enqueue(env.lock(env.observer().await)).await;
    child.pause();
    let successor = waiter.granted().await;
    assert!(successor.token() > token);

    child.send("check");
    child.resume();
    child.expect("false").await;
    assert_eq!(child.ask("release").await, "false");
    let token = successor.token();
    successor.release().await.unwrap();
    assert!(lock(&child).await > token);
}

async fn a_clients_wall_clock_decides_nothing(env: Env) {
    for skew in [86_400, -86_400] {
        let mut command = command(&env);
        skew_clock(&mut command, skew);
        let child = connected(&env, command).await;
        let ours = env.lock(env.observer().await).await.unwrap();
        let before = ours.token();
        assert_eq!(child.ask("try").await, "false");
        ours.release().await.unwrap();

        let theirs = lock(&child).await;
        let waiter = env.enqueue(env.lock(env.observer().await)).await;
        sleep(SHORT + ms(500)).await;
        assert_eq!(child.ask("check").await, "true");
        assert!(waiter.is_waiting());
        assert!(env.status().await.holders[0].age.unwrap() < secs(600));

        child.kill();
        let after = waiter.granted().await;
        assert!(before < theirs && theirs < after.token());
        after.release().await.unwrap();
    }
}
