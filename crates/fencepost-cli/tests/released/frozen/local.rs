//! docs/local.md

use crate::released::support::Shell;

#[test]
fn the_forms_of_a_path_name_one_directory() {
    let shell = Shell::new();
    shell.program("backup.sh");
    shell.run("install -d -m 2770 shop/locks").exits(0);
    let line = format!("fencepost run backup --store local:{}", shell.path("shop/locks"));
    shell.run(&format!("{line} -- ./backup.sh")).exits(0).prints("backup.sh\n");

    let _holder = shell.hold(&line);
    for url in ["'local:~/shop/locks'", "local:shop/locks", "' LOCAL:shop/locks '"] {
        shell.run(&format!("fencepost run backup -n --store {url} -- true")).exits(75);
    }
    shell.run("stat -c %a shop/locks shop/locks/fencepost.db").prints("2770\n660\n");
    shell.run("fencepost run x --store local:made -- stat -c %a made").exits(0).prints("700\n");
}

#[test]
fn the_default_directory() {
    let shell = Shell::new();
    shell.program("backup.sh");
    let line = "fencepost run backup -- ./backup.sh";
    shell.run_with_no_store(line).exits(0).prints("backup.sh\n");
    assert!(shell.has(".local/state/fencepost/fencepost.db"));

    shell.run("fencepost once k --store local:state/fencepost -- echo ran").prints("ran\n");
    let line = "XDG_STATE_HOME=$PWD/state fencepost once k -- echo ran";
    shell.run_with_no_store(line).exits(0).prints("");
}
