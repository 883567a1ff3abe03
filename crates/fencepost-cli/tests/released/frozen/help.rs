//! The examples in `fencepost SUBCOMMAND --help`. Those that name a server are on its page.

use crate::released::support::Shell;

#[test]
fn run() {
    let shell = Shell::new();
    for (line, program) in [
        ("fencepost run backup -- ./backup.sh", "backup.sh"),
        ("fencepost run sync -n -E 0 -- ./sync.sh", "sync.sh"),
        ("fencepost run exports --limit 4 -- ./export.sh", "export.sh"),
    ] {
        shell.program(program);
        shell.run(line).exits(0).prints(&format!("{program}\n"));
    }
    let token = || {
        let finished = shell.run("fencepost run db -- sh -c 'echo $FENCEPOST_TOKEN'").exits(0);
        finished.stdout.trim().parse::<i64>().unwrap()
    };
    assert!(token() < token());
}

#[test]
fn once() {
    let shell = Shell::new();
    shell.program("migrate.sh");
    let migrate = "fencepost once migrate-v42 --keep 1year -- ./migrate.sh";
    shell.run(migrate).exits(0).prints("migrate.sh\n");
    shell.run(migrate).exits(0).prints("");
    shell.run("fencepost once migrate-v42 --forget").exits(0);
    shell.run(migrate).exits(0).prints("migrate.sh\n");
}

#[test]
fn status_and_break() {
    let shell = Shell::new();
    let _stock = shell.hold("fencepost run stock/42");
    let holder = shell.hold("fencepost run deploy --lease 6s");
    let listed = shell.run("fencepost status --prefix stock/").exits(0).stdout;
    assert!(listed.contains("stock/42") && !listed.contains("deploy"), "{listed}");
    let token = shell.run("fencepost status deploy --json | jq '.[].holders[].token'").exits(0);
    let token = token.stdout.trim();
    assert!(shell.run("fencepost status deploy").exits(0).stdout.contains(token));

    shell.run("fencepost break deploy --token 1767225600000000").exits(1);
    shell.run(&format!("fencepost break deploy --token {token}")).exits(0);
    holder.wait().exits(76);

    let holder = shell.hold("fencepost run deploy --lease 6s");
    shell.run("fencepost break deploy --force").exits(0);
    holder.wait().exits(76);
    shell.run("fencepost run deploy -- fencepost break free --force").exits(0);
}

#[test]
fn man_pages_and_completions() {
    let shell = Shell::new();
    shell.run("mkdir -p migrations ~/.zfunc ~/.config/fish/completions").exits(0);
    for (line, printed) in [
        ("fencepost man | man -l -", "fencepost"),
        // man(1) finds that directory by `~/.local/bin` on the path.
        (
            "export MANPATH=~/.local/share/man
             fencepost man --dir ~/.local/share/man/man1 && man fencepost-run",
            "nonblock",
        ),
        ("source <(fencepost completions bash); complete -p fencepost", "-F"),
        ("fencepost completions zsh > ~/.zfunc/_fencepost; cat ~/.zfunc/*", "#compdef fencepost"),
        (
            "fencepost completions fish > ~/.config/fish/completions/fencepost.fish
             cat ~/.config/fish/completions/*",
            "complete -c fencepost",
        ),
        ("fencepost completions elvish", "fencepost"),
        ("fencepost completions powershell", "fencepost"),
        ("fencepost schema postgres > migrations/0007_fencepost.sql; cat migrations/*", "CREATE"),
    ] {
        let finished = shell.run(line).exits(0);
        assert!(finished.stdout.contains(printed), "{line}: {finished:?}");
    }
}
