//! Lines that were written for flock(1).

use crate::host::Host;

#[test]
fn a_line_does_what_it_does_under_flock() {
    let host = Host::new();
    for line in [
        "FLOCK lock echo -n -w 5 --help -v -- --store",
        "FLOCK -xn lock printf '%s|' '' '$HOME' -c",
        "FLOCK -w10 -E 9 $PWD/lock -c 'echo a | tr a b; exit 3'",
        "FLOCK --shared --timeout=.5 lock --command 'echo $0'",
        "SHELL=/bin/bash FLOCK -e -o lock -c 'echo $0'",
        "FLOCK --nb -F lock sh -c 'echo \"$@\"' sh -- -n",
        "echo in | FLOCK . cat",
        "FLOCK -s lock FLOCK -s -n lock echo shared",
        "FLOCK lock FLOCK -n -E 1 lock echo busy",
    ] {
        let [theirs, ours] = ["flock", "fencepost run"]
            .map(|program| host.shell(&line.replace("FLOCK", program)).finish());
        assert_eq!((ours.code, &ours.stdout), (theirs.code, &theirs.stdout), "{line}: {ours:?}");
    }
}

#[test]
fn options_may_also_follow_the_name() {
    let host = Host::new();
    let _holder = host.hold("run x");
    host.call("run x -n -E 9 echo ran").exits(9).prints("");
    host.call("run x --namespace other echo -n ran").exits(0).prints("ran");
}

#[test]
fn the_descriptor_form_points_to_acquire() {
    let host = Host::new();
    for line in ["run 9", "run -n 200", "run -u 9"] {
        host.call(&format!("{line} 9>lock")).exits(2).says("fencepost acquire");
    }
}
