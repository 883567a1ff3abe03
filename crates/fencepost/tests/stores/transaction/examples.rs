//! The examples, run as a user runs them.

use std::process::Command;

use super::site::{Kind, Site};

/// Runs an example with no store but what `arguments` name, and returns what it printed.
fn run(example: &str, arguments: &[&str]) -> Result<String, String> {
    let tests = std::env::current_exe().unwrap();
    let program = tests.ancestors().nth(2).unwrap().join("examples").join(example);
    assert!(program.exists(), "run `cargo build --all-features --examples` first");
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(program);
    testkit::local::at_home(command.args(arguments), home.path());
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("{text}");
    if output.status.success() { Ok(text) } else { Err(text) }
}

/// The numbers on the line that starts with `title`.
fn figures(report: &str, title: &str) -> Vec<f64> {
    let line = report.lines().find_map(|line| line.strip_prefix(title)).expect(title);
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

fn sells_exactly_1000_in_fair_shares(arguments: &[&str]) {
    let report = run("flash_sale", arguments).unwrap();
    assert!(figures(&report, "no lock")[1] > 0.0, "it is oversold without the lock");
    let [sold, oversold, .., least, most] = figures(&report, "lock")[..] else {
        panic!("{report}")
    };
    assert_eq!((sold, oversold), (1000.0, 0.0));
    assert_eq!(figures(&report, "batch")[..2], [1000.0, 0.0]);
    // An equal share is 15.6. A process that the system keeps waiting misses some turns.
    assert!(least >= 8.0 && most <= 31.0, "{report}");
}

#[test]
fn flash_sale_needs_no_arguments() {
    sells_exactly_1000_in_fair_shares(&[]);
}

#[test]
fn flash_sale_explains_a_store_that_cannot_work() {
    assert!(run("flash_sale", &["memory:"]).unwrap_err().contains("use local:"));
    assert!(run("flash_sale", &["etcd://a"]).unwrap_err().contains("unknown scheme"));
}

#[cfg(feature = "redis")]
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn flash_sale_on_redis() {
    let redis = testkit::stores::Store::named("redis").start().await;
    sells_exactly_1000_in_fair_shares(&[&redis.url()]);
}

fn credits_once_only_when_protected(orders: u8, arguments: &[&str]) {
    let report =
        run("recharge", &[&["--orders", &orders.to_string()], arguments].concat()).unwrap();
    assert!(figures(&report, "no protection")[1] > 0.0);
    assert_eq!(figures(&report, "lock released before the commit")[2], 0.0);
    for title in ["lock + fence", "transaction::once"] {
        assert_eq!(figures(&report, title), [orders.into(), 0.0, 0.0]);
    }
}

#[test]
fn recharge_needs_no_server() {
    credits_once_only_when_protected(10, &[]);
}

#[tokio::test]
#[ignore = "needs postgresql and mariadb-server: run scripts/test"]
async fn both_examples_work_on_every_database() {
    for kind in [Kind::Sqlite, Kind::Postgres, Kind::MySql] {
        let site = Site::new(kind).await;
        let url = site.url();
        let store = if kind == Kind::Sqlite { "local:" } else { &url };
        let small = [store, "--database", &url, "--stock=40", "--processes=2", "--buyers=4"];
        let fenced = (&[][..], &["lock + fence", "batch + fence"][..]);
        for (more, titles) in [fenced, (&["--row-lock"], &["row lock"])] {
            let report = run("flash_sale", &[&small, more].concat()).unwrap();
            for title in titles {
                assert_eq!(figures(&report, title)[..2], [40.0, 0.0]);
            }
        }
        credits_once_only_when_protected(10, &small[..3]);
    }
}
