//! `run` on a terminal.

use rustix::process::Signal;

use crate::host::{Host, send, state_of, until};
use crate::pty::{CTRL_C, CTRL_D, CTRL_Z, Pty};

/// Asks the terminal for lines, and answers each.
const CHAT: &str =
    "echo $$ > pids; echo listening; while read -r line; do echo \"got-$line\"; done";
/// Never touches the terminal's input.
const NAP: &str = "echo $$ > pids; echo napping; exec sleep 120";

fn host() -> Host {
    let host = Host::new();
    host.write("chat", CHAT);
    host.write("nap", NAP);
    host
}

fn wait_for_state(host: &Host, state: char) {
    let command = host.read("pids").trim().parse().unwrap();
    until(&format!("the command is in state {state}"), || state_of(command) == Some(state));
}

#[test]
fn the_command_reads_the_terminal_however_it_was_started() {
    let host = host();
    let mut pty = Pty::bash(&host);
    for line in [
        "fencepost run x -- sh chat",
        "fencepost run x -- sh chat | cat",
        "fencepost run x -- fencepost run y -- sh chat",
        "sh -c 'fencepost run x -- fencepost once k -- sh chat; exit $?'",
    ] {
        pty.enter(line).expect("listening").enter("one").expect("got-one");
        pty.press(CTRL_D).exits(0);
    }
}

#[test]
fn outside_a_pipeline_the_command_is_in_the_foreground_from_its_start() {
    let host = host();
    host.write("where", "set -- $(cat /proc/$$/stat); [ $5 = $8 ]");
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x -- sh where").exits(0);
    pty.enter("sh -c 'fencepost run x -- sh where 2>/dev/null; exit $?'").exits(0);
}

#[test]
fn a_script_has_the_terminal_again_even_if_we_are_killed() {
    let host = host();
    host.write("script", "fencepost run x -- sh nap; fencepost run x -- true </dev/null; sh chat");
    let mut pty = Pty::bash(&host);
    pty.enter("sh script").expect("napping");
    let holder = host.status("x")[0]["holders"][0]["pid"].as_u64().unwrap();
    send(holder.try_into().unwrap(), Signal::KILL);
    pty.expect("listening").enter("one").expect("got-one").press(CTRL_D).exits(0);
}

#[test]
fn a_script_has_the_terminal_again_afterwards() {
    let host = host();
    host.write("script", "fencepost run x -- sh chat; sh chat");
    let mut pty = Pty::bash(&host);
    pty.enter("sh script").expect("listening").enter("one").expect("got-one").press(CTRL_D);
    pty.expect("listening").enter("two").expect("got-two").press(CTRL_D).exits(0);
}

#[test]
fn a_pager_gets_the_terminal_back_from_the_command() {
    let host = host();
    host.write("ask", "read -r answer; echo $answer; until [ -e paged ]; do sleep 0.05; done");
    host.write("pager", "read -r text; echo shows-$text; read -r key </dev/tty; touch paged");
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x -- sh ask | sh pager").enter("one").expect("shows-one");
    pty.enter("q").exits(0);
}

#[test]
fn an_interactive_shell_runs_under_the_lock() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("PS1='<in''ner>' fencepost run x -- bash --norc --noediting").expect("<inner>");
    pty.enter("sh nap").expect("napping").press(CTRL_C).expect("<inner>");
    pty.enter("exit 7").exits(7);
}

#[test]
fn ctrl_c_ends_the_command_and_the_loop_or_script_around_it() {
    let host = host();
    host.write("napper", "fencepost run x -- sh nap </dev/null; touch went-on");
    host.write("chatter", "fencepost run x -- sh chat; touch went-on");
    let mut pty = Pty::bash(&host);
    pty.enter("for n in 1 2; do fencepost run x -- sh nap; touch went-on; done");
    pty.expect("napping").press(CTRL_C).exits(130);
    pty.enter("bash napper").expect("napping").press(CTRL_C).exits(130);
    pty.enter("bash chatter").expect("listening").enter("one").expect("got-one");
    pty.press(CTRL_C).exits(130);
    assert!(!host.has("went-on"));
    host.call("run x -n -- true").exits(0);
}

#[test]
fn ctrl_z_stops_the_command_and_fg_continues_it() {
    let host = host();
    let mut pty = Pty::bash(&host);
    for line in [
        "fencepost run x --lease 5m -- sh chat",
        "fencepost run x --lease 5m -- sh chat | cat",
        "sh -c 'fencepost run x --lease 5m -- sh chat; exit $?'",
    ] {
        pty.enter(line).expect("listening").enter("one").expect("got-one");
        pty.press(CTRL_Z).expect("cannot renew its lock").expect("Stopped").prompt();
        wait_for_state(&host, 'T');
        host.call("run x -n -- true").exits(75);
        pty.enter("fg").enter("two").expect("got-two").press(CTRL_D).exits(0);
    }
}

#[test]
fn ctrl_z_reaches_a_command_that_never_asked_for_the_terminal() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x --lease 5m -- sh nap | cat").expect("napping");
    pty.press(CTRL_Z).expect("Stopped").prompt();
    wait_for_state(&host, 'T');
    pty.enter("bg").prompt();
    wait_for_state(&host, 'S');
    pty.enter("kill %1");
    host.call("run x -- sh survivors").exits(0).prints("");
}

#[test]
fn a_background_job_that_reads_stops_until_fg() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("set -b; fencepost run x --lease 5m -- sh chat &").expect("Stopped");
    pty.enter("fg").enter("one").expect("got-one").press(CTRL_D).exits(0);
}

#[test]
fn a_job_left_stopped_is_killed_before_the_next_holder_runs() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x --lease 4s -- sh nap").expect("napping");
    pty.press(CTRL_Z).expect("Stopped").prompt();
    host.call("run x -- sh survivors").exits(0).prints("");
    pty.enter("fg").expect("is lost").exits(76);
}

#[test]
fn a_command_that_is_stopped_and_continued_from_elsewhere_finishes() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x --lease 2s -- sh chat").expect("listening");
    send(host.pid_in("pids"), Signal::STOP);
    host.call("run x -w 2.5 -- true").exits(75);
    send(host.pid_in("pids"), Signal::CONT);
    pty.enter("one").expect("got-one").press(CTRL_D).exits(0);
}

#[test]
fn a_command_that_handles_ctrl_z_finishes_under_cpulimit() {
    let host = host();
    // It is continued by a child of its own, so that no slow test thread prolongs the stop.
    let limit = "for n in 1 2 3; do kill -STOP $$; sleep 0.05; kill -CONT $$; sleep 0.05; done";
    host.write("limited", &format!("trap : TSTP; ({limit}); exit 7"));
    Pty::bash(&host).enter("fencepost run x -- sh limited").exits(7);
}

#[test]
fn a_program_that_answers_ctrl_z_with_stop_is_suspended() {
    let host = host();
    host.write("editor", "trap 'kill -STOP $$; exit 7' TSTP; echo editing; read line");
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x --lease 5m -- sh editor").expect("editing").press(CTRL_Z);
    pty.expect("Stopped").prompt().enter("fg").exits(7);
}

#[test]
fn ctrl_c_ends_the_work_that_a_command_left_in_the_background() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x -- sh -c 'sh nap &'").expect("waiting for process");
    pty.press(CTRL_C).exits(130);
    host.call("run x -n -- sh survivors").exits(0).prints("");
    pty.enter("fencepost run x -- setsid sh nap").expect("napping");
    until("fencepost has the terminal", || {
        let holder = &host.status("x")[0]["holders"][0]["pid"];
        let stat = std::fs::read_to_string(format!("/proc/{holder}/stat")).unwrap();
        stat.split(' ').nth(7) == Some(&holder.to_string())
    });
    pty.press(CTRL_C).exits(130);
}

#[test]
fn ctrl_z_does_not_hang_a_session_with_no_shell() {
    let host = host();
    let mut pty = Pty::running(&host, "exec fencepost run x -- sh chat");
    pty.expect("listening").press(CTRL_Z).expect("^Z").enter("one").expect("got-one");
}

#[test]
fn closing_the_terminal_ends_the_command_and_frees_the_lock() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x --lease 5m -- sh nap").expect("napping");
    drop(pty);
    host.call("run x -- sh survivors").exits(0).prints("");
}

#[test]
fn the_terminal_is_usable_after_a_command_that_was_killed_or_not_found() {
    let host = host();
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x -- sh -c 'stty -echo; kill -9 $$'").exits(137);
    assert!(pty.echoes());
    pty.enter("stty tostop; fencepost run x -- no-such-program").expect("cannot run").exits(127);
}

#[test]
fn a_waiter_is_shown_the_holder_and_its_place_and_can_give_up() {
    let host = host();
    let holder = host.hold("run x --label nightly");
    let ahead = host.start("run x -- true");
    host.wait_for_waiters("x", 1);
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost run x -- touch ran");
    pty.expect(&format!("pid {} \"nightly\"", holder.id())).expect("number 2 in line");
    drop(ahead);
    pty.expect("you are next").press(CTRL_C).exits(130);
    assert_eq!(host.status("x")[0]["waiters"], serde_json::json!([]));
    assert!(!host.has("ran"));
}

#[test]
fn a_duplicate_is_shown_who_runs_and_that_it_is_done() {
    let host = host();
    let first = host.hold("once report");
    let mut pty = Pty::bash(&host);
    pty.enter("fencepost once report -- false").expect(&format!("pid {}", first.id()));
    first.finish().exits(0);
    pty.expect("already done").expect("it ran at 20").expect(" ago) on ").exits(0);
}
