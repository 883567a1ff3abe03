//! Bad and pasted input, passwords, and the help, completions and man pages.

use testkit::process::free_port;

use crate::host::Host;

const SUBCOMMANDS: [&str; 11] = [
    "run",
    "once",
    "acquire",
    "extend",
    "release",
    "status",
    "break",
    "doctor",
    "schema",
    "completions",
    "man",
];

#[test]
fn bad_input_gives_2_and_its_cause_and_runs_nothing() {
    let host = Host::new();
    let long = "n".repeat(5000);
    for (arguments, cause) in [
        ("run ''", "empty"),
        (&format!("run {long}"), "too long"),
        ("run fencepost:x", "reserved"),
        ("run \"$(printf '\\377')\"", "UTF-8"),
        ("run", "<NAME>"),
        (&format!("run x --label {long}"), "label is too long"),
        ("run x --limit 0", "--limit"),
        ("run x --limit -1", "--limit"),
        ("run x --permits 2", "--limit"),
        ("run x -s --permits 2", "cannot be used with"),
        ("run x --limit 2 --permits 0", "--permits"),
        ("run x --limit 200 --permits 101", "--permits"),
        ("run x --limit 2 --permits 3", "3 permits"),
        ("run x --changing-limit", "--limit"),
        ("run x --service -o", "cannot be used with"),
        ("run x --store '\"redis://127.0.0.1\"'", "in quotes"),
        ("once k --every 0", "period"),
        ("once k --every daily", "not a duration"),
        ("run x --limit 2 -s", "cannot be used with"),
        ("run x -n -w 1", "cannot be used with"),
        ("run x -w soon", "not a duration"),
        ("run x -w -1", "negative"),
        ("run x -w '18446744073709551615s 1000ms'", "out of range"),
        ("run x -E 256", "256"),
        ("run x --lease 10ms", "too short"),
        ("run x --lease 2days", "too long"),
        ("run x --namespace a:b", "namespace"),
        ("run x --store ''", "empty"),
        ("run x --store etcd://127.0.0.1", "unknown scheme \"etcd\""),
        ("run x --store 127.0.0.1:6379", "no scheme"),
        ("run x --store 'local:?colour=red'", "colour"),
        ("once ''", "key"),
        (&format!("once {long}"), "4096"),
        ("once k --forget", "cannot be used with"),
        ("run 'backup\r'", r#""backup\r" has a stray '\r', as a file with CRLF"#),
        ("run 'backup\n'", r"stray '\n'"),
        ("run 'backup '", "stray ' '"),
        ("run '\u{feff}backup'", "byte order mark"),
        ("run 'backup\u{a0}'", r"stray '\u{a0}'"),
        ("once 'report\r'", r#"key "report\r""#),
        ("once 'report\r-monday'", "CRLF"),
        ("once 're\u{200b}port'", r"stray '\u{200b}'"),
        ("run x --namespace 'shop\r'", r"'\r'"),
        ("run x --namespace '\u{feff}shop'", r"'\u{feff}'"),
        ("run x --store '\u{feff}local:store'", r"invisible character '\u{feff}'"),
        ("run x --store 'local:store\r/locks'", r"invisible character '\r'"),
        ("run x --store 'local:store\u{200b}'", "invisible character"),
        ("once k --keep 0", "kept from"),
        ("once k --keep 1M", "minutes or months"),
    ] {
        host.call(&format!("{arguments} -- touch ran")).exits(2).says(cause).prints("");
    }
    for (arguments, cause) in [
        ("", "Examples"),
        ("-n x touch ran", "fencepost run"),
        ("/var/lock/x touch ran", "fencepost run"),
        ("once k -c 'touch ran'", "sh -c"),
        ("run x -c 'touch ran' more", "cannot be used with"),
        ("once k", "<COMMAND>"),
        ("run x", "<COMMAND>"),
        ("once k touch ran", "goes after '--'"),
        ("status ''", "empty"),
        ("status --once ''", "key"),
        ("status x --once k", "cannot be used with"),
        ("acquire x", "--for"),
        ("acquire x --for 0", "500ms"),
        ("acquire x --for 20years", "--for"),
        ("extend handle", "--for"),
        ("break x", "--force"),
        ("break x --force --token 1", "cannot be used with"),
        ("break x --token abc", "whole number"),
        ("completions csh", "bash"),
    ] {
        host.call(arguments).exits(2).says(cause).prints("");
    }
    assert!(!host.has("ran"));
    let unknown = host.call("run x -q -- true").exits(2).stderr;
    assert!(!unknown.contains("-- -q"), "{unknown}");
}

#[test]
fn an_empty_store_variable_does_not_fall_back_to_this_host() {
    Host::on("").call("run x -- true").exits(2).says("FENCEPOST_STORE");
}

#[test]
fn pasted_input_means_the_same_as_clean_input() {
    let host = Host::new();
    let _holder = host.hold("run x");
    let dir = host.path("store").display().to_string();
    for arguments in [
        format!("run x -n --store ' LOCAL:{dir}\r\n'"),
        format!("--store=local://{dir}/ run x -n"),
        "run x -n --store local:store".to_owned(),
        "run x -w 1h -w 0".to_owned(),
        "run -w ' 100 MS ' --lease '1m 30s' x".to_owned(),
    ] {
        host.call(&format!("{arguments} -- true")).exits(75);
    }
    host.call("run y -w 1e18 -- true").exits(0);
}

#[test]
fn the_private_store_comes_with_a_warning() {
    Host::on("memory:").call("run x -- true").exits(0).says("keeps nobody out");
}

#[test]
fn a_store_that_was_forgotten_or_misplaced_is_pointed_out() {
    let host = Host::on("local:");
    for line in ["run redis://cache -- true", "status", "break x --force", "once k --forget"] {
        host.call(line).exits(0).says("see --store");
    }
    host.call("run https://example.com/page -- true").exits(0).says_nothing();
}

#[test]
fn no_output_shows_a_password() {
    let nobody = format!("127.0.0.1:{}", free_port());
    let url = format!("redis://app:hunter2@{nobody}");
    let host = Host::on(&url);
    let mut lines = ["--help", "-h", "man", "completions zsh", "schema"].map(String::from).to_vec();
    lines.extend(SUBCOMMANDS.map(|subcommand| format!("{subcommand} --help")));
    lines.extend(["doctor -vv", "status -vv", "run x -vv -- true"].map(String::from));
    let misplaced = [
        "URL run x -- true",
        "run x URL -- true",
        "run URL -v --store local:store -- true",
        "acquire URL --for 1m -v --store local:store",
        "once URL --store local:store -- fencepost status --store local:store",
        "run x --stor=URL -- true",
        "run x --lease URL -- true",
        "run x -E URL -- true",
        "run x --limit URL -- true",
        "run x --store local:store -- URL",
        "status URL --store local:store",
        "status --namespace URL",
        "break x --token URL",
        "break URL --force --store local:store",
        "release URL",
        "extend URL --for 1m",
        "status --password-file URL",
        "doctor URL",
        "doctor --json=URL",
        "help URL",
        "completions URL",
    ];
    lines.extend(misplaced.map(|line| line.replace("URL", &url)));
    for scheme in ["redis", "zk", "postgres", "mysql", "unknown"] {
        lines.push(format!("doctor -vv --store '{scheme}://app:hunter2@{nobody}/0?bad=hunter2'"));
        lines.push(format!("doctor -vv --store '{scheme}://app:hunter2/hunter2@{nobody}'"));
    }
    let started: Vec<_> = lines.iter().map(|line| (line, host.start(line))).collect();
    for (line, running) in started {
        let output = running.finish().output();
        assert!(!output.is_empty() && !output.contains("hunter2"), "{line}: {output}");
    }
}

#[test]
fn every_subcommand_has_examples_a_completion_and_a_man_page() {
    let host = Host::new();
    host.call("man --dir pages").exits(0);
    let page = host.call("man").exits(0).stdout;
    assert!(page.contains(".TH fencepost 1") && page.contains(".SH \"EXIT STATUS\""), "{page}");
    let scripts = ["bash", "zsh", "fish"].map(|shell| host.call(&format!("completions {shell}")));
    for subcommand in SUBCOMMANDS {
        let help = host.call(&format!("{subcommand} --help")).exits(0).stdout;
        assert!(help.contains("Examples:"), "{help}");
        assert!(host.read(&format!("pages/fencepost-{subcommand}.1")).contains(".SH EXAMPLES"));
        assert!(scripts.iter().all(|script| script.stdout.contains(subcommand)));
    }
}

#[test]
fn every_option_of_the_manual_is_in_a_man_page_and_completed() {
    let host = Host::new();
    host.call("man --dir pages").exits(0);
    let pages = host.shell("cat pages/*").finish().stdout.replace(r"\-", "-");
    let script = host.call("completions bash").exits(0).stdout;
    let manual = include_str!("../../../../docs/manual/command.md");
    let words = manual.split(|one: char| !one.is_ascii_lowercase() && one != '-');
    let options: Vec<_> =
        words.filter(|it| it.starts_with("--") && it.contains(char::is_alphabetic)).collect();
    assert!(options.contains(&"--every"));
    for option in options {
        assert!(pages.contains(option) && script.contains(option), "{option}");
    }
}

#[test]
fn bash_completes_a_subcommand() {
    let host = Host::new();
    let complete = "COMP_WORDS=(fencepost doc); COMP_CWORD=1; _fencepost fencepost doc fencepost";
    host.write(
        "try",
        &format!("source <(fencepost completions bash); {complete}; echo $COMPREPLY"),
    );
    host.shell("bash try").finish().prints("doctor\n");
}
