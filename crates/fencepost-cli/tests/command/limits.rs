//! A system that is short of descriptors, processes or disk.

use crate::host::{Host, until};

/// Raises a limit from `least` until the line works. Until then it must give 70 and the cause.
fn raise_until_it_works(host: &Host, least: u32, line: &str, cause: &str) {
    let works = |limit: &u32| {
        let finished = host.shell(&line.replace("LIMIT", &limit.to_string())).finish();
        let works = finished.stdout == "ran\n" || finished.stderr.contains("Connection refused");
        if !works {
            assert!(!finished.stderr.contains("panicked"), "{limit}: {finished:?}");
            finished.exits(70).says(cause);
        }
        works
    };
    assert!((least..64).find(works).is_some_and(|limit| limit > least), "{line}");
}

#[test]
fn too_few_descriptors_give_70_and_the_cause() {
    let line = "prlimit --nofile=LIMIT fencepost run x echo ran";
    raise_until_it_works(&Host::new(), 4, line, "Too many open files");
}

#[test]
fn too_few_threads_give_70_and_the_cause() {
    // The limit does not bind root, and counts all of a user's processes outside a new namespace.
    let user = match rustix::process::geteuid().is_root() {
        true => format!("setpriv --reuid {}", 1_000_000 + std::process::id()),
        false => "unshare --user --map-current-user".to_owned(),
    };
    let host = Host::new();
    // That user may not be able to reach the build's directory.
    host.shell("chmod 777 . && cp \"$(command -v fencepost)\" .").finish().exits(0);
    let mut stores = vec![host.store().to_owned()];
    if cfg!(feature = "redis") {
        // Looking up a name takes a thread too.
        stores.push(format!("redis://localhost:{}", testkit::process::free_port()));
    }
    for store in stores {
        let line =
            format!("exec {user} prlimit --nproc=LIMIT ./fencepost run x --store {store} echo ran");
        raise_until_it_works(&host, 1, &line, "Resource temporarily unavailable");
    }
}

#[test]
fn a_limit_on_file_sizes_is_waited_through_like_a_full_disk() {
    let host = Host::new();
    let holder = host.hold("run other");
    let waiter = host.shell("exec prlimit --fsize=1000:unlimited fencepost run x -w 1m echo ran");
    until("it says why it waits", || waiter.said().contains("through an outage"));
    host.shell(&format!("prlimit --pid {} --fsize=unlimited", waiter.id())).finish().exits(0);
    waiter.finish().exits(0).prints("ran\n");
    holder.finish().exits(0);
    // The command itself still dies of it.
    host.call("run x -- sh -c 'ulimit -f 0; echo > file'").exits(153);
}
