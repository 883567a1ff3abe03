//! The settings file, and what overrides it.

use serde_json::json;

use crate::host::Host;

/// Writes the user's file. It names a store, so the one in /etc is never read.
fn configure(host: &Host, more: &str) -> String {
    std::fs::create_dir_all(host.path(".config")).unwrap();
    let store = format!("store = 'local:{}'", host.path("store").display());
    host.write(".config/fencepost.toml", &format!("{store}\n{more}"));
    host.path(".config/fencepost.toml").display().to_string()
}

#[test]
fn cron_and_sudo_find_the_store_of_the_shell() {
    let host = Host::new();
    configure(&host, "namespace = 'shop'");
    let _holder = host.hold("run x --namespace shop");
    for variables in ["", "HOME=/nowhere XDG_CONFIG_HOME=/nowhere USER=nobody"] {
        let line = format!("env -i PATH=$PATH {variables} fencepost run x -n -- true");
        host.shell(&line).finish().exits(75);
    }
}

#[test]
fn flags_come_before_variables_and_those_before_the_file() {
    let host = Host::new();
    let file = configure(&host, "namespace = 'file'\nlease = 7");
    let doctor = |variables: &str, flags: &str| {
        let line = format!("env -i PATH=$PATH {variables} fencepost doctor {flags}");
        host.shell(&line).finish().exits(0)
    };
    let variables = "FENCEPOST_STORE=local:b FENCEPOST_NAMESPACE=variable FENCEPOST_LEASE=8s";
    for (variables, flags, directory, namespace, lease, sources) in [
        ("", "", "store", "file", 7000, [file.as_str(); 3]),
        (
            variables,
            "",
            "b",
            "variable",
            8000,
            ["FENCEPOST_STORE", "FENCEPOST_NAMESPACE", "FENCEPOST_LEASE"],
        ),
        (
            variables,
            "--store local:c --namespace flag --lease 9",
            "c",
            "flag",
            9000,
            ["--store", "--namespace", "--lease"],
        ),
    ] {
        let report = doctor(variables, &format!("--json {flags}")).json();
        assert!(
            report["server"].as_str().unwrap().contains(&format!("{:?}", host.path(directory)))
        );
        assert_eq!((&report["namespace"], &report["lease_ms"]), (&json!(namespace), &json!(lease)));
        let [store, namespace, lease] = sources;
        assert_eq!(
            report["sources"],
            json!({ "store": store, "namespace": namespace, "lease": lease })
        );
    }
    assert!(doctor("", "").stdout.contains(&format!("store from {file}")));
}

#[test]
fn a_file_that_cannot_be_used_gives_2_and_its_cause_and_no_password() {
    let host = Host::new();
    let run = |file: &str| {
        let line = format!(
            "unset FENCEPOST_STORE; FENCEPOST_SETTINGS={file} fencepost run x -- touch ran"
        );
        let finished = host.shell(&line).finish().exits(2).says(file);
        assert!(!finished.output().contains("hunter2"), "{finished:?}");
        finished
    };
    for (text, cause) in [
        ("stor = 'URL'", "unknown key \"stor\""),
        ("FENCEPOST_STORE='URL'", "the keys are store, namespace and lease"),
        ("[fencepost]\nstore = 'URL'", "unknown key \"fencepost\""),
        ("'URL' = 1", "unknown key"),
        ("# ours\nstore = URL", "line 2"),
        ("store = 'URL'\nstore = 'URL'", "duplicate key"),
        ("store = ['URL']", "store: write text in quotes"),
        ("store = ''", "empty"),
        ("", "the file is empty"),
        ("store = 'local:locks'", "relative"),
        ("store = 'xURL'", "unknown scheme"),
        ("namespace = 'URL'", "namespace: that is a URL"),
        ("namespace = 'a b'", "use letters"),
        ("lease = 'URL'", "lease: not a duration"),
        ("lease = 0.1", "too short"),
    ] {
        host.write("bad.toml", &text.replace("URL", "redis://app:hunter2@127.0.0.1:1"));
        run("bad.toml").says(cause);
    }
    std::fs::write(host.path("wide.toml"), b"\xff\xfes\0").unwrap();
    run("wide.toml").says("UTF-8");
    run("missing.toml").says("No such file");
    std::fs::create_dir(host.path("folder")).unwrap();
    run("folder").says("directory");
    assert!(!host.has("ran") && !host.has(".local"));
}

#[test]
fn a_password_file_that_cannot_be_used_gives_2_and_its_cause_and_no_password() {
    let host = Host::new();
    let run = |file: &str, cause: &str| {
        let finished = host.call(&format!("run x --password-file {file} touch ran"));
        let finished = finished.exits(2).says("--password-file").says(cause);
        assert!(!finished.output().contains("hunter2"), "{finished:?}");
    };
    for (text, cause) in [("\n", "empty"), ("app\nhunter2\n", "several lines"), ("h\0u\0", "UTF-8")]
    {
        host.write("secret", text);
        run("secret", cause);
    }
    run("hunter2", "No such file");
    run(".", "directory");
    run("/dev/zero", "too large");
    assert!(!host.has("ran") && !host.has("store"));
}

#[test]
fn a_bad_variable_is_named() {
    let host = Host::new();
    host.shell("FENCEPOST_LEASE=soon fencepost status").finish().exits(2).says("FENCEPOST_LEASE");
    host.shell("FENCEPOST_NAMESPACE= fencepost status").finish().exits(2).says("namespace");
}

#[test]
fn a_file_that_gave_no_setting_is_not_blamed() {
    let refused = Host::new().call("run x --namespace a/b -- true").exits(2).says("namespace");
    assert!(!refused.stderr.contains("settings"), "{refused:?}");
}
