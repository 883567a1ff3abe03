//! Servers that lack commands, withhold rights, forget scripts or run out of memory.

use fencepost::once::Begun;
use fencepost::{ErrorKind, Outcome};
use futures_util::future::{join, join_all};
use testkit::redis::{Layout, Options, major_version};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    forgotten_scripts_fail_nothing,
    a_hosted_server_without_admin_commands_or_pub_sub_works,
    the_documented_rights_are_enough,
    a_user_without_channel_rights_is_still_granted_in_turn,
    a_name_outside_the_users_keys_fails_alone,
    a_user_who_may_not_run_scripts_is_refused,
    a_full_server_keeps_and_releases_locks_but_grants_no_new_one,
    a_server_with_no_connection_to_spare_still_renews,
    a_waiter_is_woken_after_its_connections_were_killed,
    whichever_key_is_evicted_the_holder_is_told_and_the_queue_moves_on,
);

/// Scenario 17.
async fn forgotten_scripts_fail_nothing(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, SHORT).await;
    let forget = || server.run(&["SCRIPT", "FLUSH"]);
    forget().await;
    let guard = client.mutex("job").try_lock().await.unwrap().unwrap();
    forget().await;
    assert_renewed(&guard).await;
    forget().await;
    assert_eq!(client.status("job").await.unwrap().holders.len(), 1);
    forget().await;
    guard.release().await.unwrap();
    forget().await;
    assert!(!run_once(&client, "order 7", 1).await.unwrap().is_replayed());
}

async fn a_hosted_server_without_admin_commands_or_pub_sub_works(layout: Layout) {
    let newer = if major_version() >= 7 { " FUNCTION SPUBLISH SSUBSCRIBE" } else { "" };
    let missing = format!(
        "CLIENT COMMAND CONFIG HELLO INFO KEYS PUBLISH ROLE SCAN SCRIPT SUBSCRIBE WAIT{newer}"
    );
    let remove = |options: Options, name| options.config(format!("rename-command {name} \"\""));
    let (_server, url) = launch(layout, missing.split(' ').fold(Options::new(), remove)).await;
    use_everything(&url).await;
}

async fn the_documented_rights_are_enough(layout: Layout) {
    let (_server, url) = launch(layout, Options::new().user("app", "secret", LEAST_RIGHTS)).await;
    use_everything(&url).await;
    assert_renewed(&lock(&connect(&url, SHORT).await, "job").await).await;
}

/// New users of Redis 7 start so. One that may publish hands over to one that cannot listen, and back.
async fn a_user_without_channel_rights_is_still_granted_in_turn(layout: Layout) {
    let options = Options::new().user("deaf", "secret", "~* resetchannels +@all");
    let (_server, url) = launch(layout, options.config("user full on >secret ~* &* +@all")).await;
    let deaf = connect(&url, LONG).await;
    let full = connect(&url.replace("deaf:", "full:"), SHORT).await;
    let guard = lock(&full, "job").await;
    let guard = hand_over(guard, Waiter::for_mutex(&deaf, "job").await).await;
    hand_over(guard, Waiter::for_mutex(&full, "job").await).await.release().await.unwrap();
}

async fn a_name_outside_the_users_keys_fails_alone(layout: Layout) {
    let rights = "~shop:* ~{shop:* ~fencepost:* ~redisson_* &* +@all";
    let (_server, url) = launch(layout, Options::new().user("app", "secret", rights)).await;
    let client = connect(&url, LONG).await;
    let (outside, inside) = (client.mutex("bank:job"), client.mutex("shop:job"));
    let (refused, granted) = wait::within("both end", join(outside.lock(), inside.lock())).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Refused);
    granted.unwrap().release().await.unwrap();
}

async fn a_user_who_may_not_run_scripts_is_refused(layout: Layout) {
    for (right, named) in [("@scripting", "eval"), ("time", "")] {
        let options = Options::new().user("app", "secret", &format!("~* &* +@all -{right}"));
        let (_server, url) = launch(layout, options).await;
        assert_error(&failure_of(&url).await, ErrorKind::Refused, named);
    }
}

async fn a_full_server_keeps_and_releases_locks_but_grants_no_new_one(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, SHORT).await;
    let (alone, followed) = (lock(&client, "alone").await, lock(&client, "followed").await);
    let waiter = Waiter::for_mutex(&client, "followed").await;

    let once = client.once("job", "began before");
    let Begun::Claimed(claim) = once.clone().begin().await.unwrap() else { panic!("replayed") };

    server.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    wait::within("a run is recorded", claim.finish(&7)).await.unwrap();
    assert_eq!(once.run(async |_| anyhow::Ok(8)).await.unwrap(), Outcome::Replayed(7));
    let error = client.mutex("new").try_lock().await.unwrap_err();
    assert_error(&error, ErrorKind::Unreachable, "memory");
    assert_renewed(&followed).await;
    alone.release().await.unwrap();
    assert!(!server.call::<bool>(&["EXISTS", "alone"]).await);

    server.run(&["CONFIG", "SET", "maxmemory", "0"]).await;
    hand_over(followed, waiter).await.release().await.unwrap();
    assert!(!is_busy(&client, "new").await);
}

async fn a_server_with_no_connection_to_spare_still_renews(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, SHORT).await;
    server.run(&["CONFIG", "SET", "maxclients", "1"]).await;
    let guard = lock(&client, "job").await;
    assert_renewed(&guard).await;
    guard.release().await.unwrap();
}

async fn a_waiter_is_woken_after_its_connections_were_killed(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = lock(&a, "job").await;
    let waiter = Waiter::for_mutex(&b, "job").await;
    server.run(&["CLIENT", "KILL", "USER", "default"]).await;
    hand_over(guard, waiter).await.release().await.unwrap();
}

async fn whichever_key_is_evicted_the_holder_is_told_and_the_queue_moves_on(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, SHORT).await;
    join_all(["mark", "tickets", "order", "expiry"].map(async |name| {
        let guard = lock(&client, name).await;
        let waiter = Waiter::for_mutex(&client, name).await;
        let ours = format!("fencepost:{name}:{{{name}}}");
        assert!(server.call::<bool>(&["DEL", if name == "mark" { name } else { &ours }]).await);
        assert_eq!(wait::within(name, guard.lost()).await.kind(), ErrorKind::Lost);
        let successor = waiter.granted().await;
        assert!(successor.token() > guard.token());
        successor.release().await.unwrap();
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_user_who_may_only_read_can_look_at_everything() {
    let options = Options::new().user("app", "secret", "~* &* +@all");
    let keys = if major_version() >= 7 { "%R~*" } else { "~*" };
    let reader = format!("user reader on >secret {keys} resetchannels +@read +@scripting +time");
    let (server, url) = launch(Layout::Plain, options.config(reader)).await;
    let client = connect(&url, LONG).await;
    let _guard = lock(&client, "job").await;
    let _waiter = Waiter::for_mutex(&client, "job").await;
    server.run(&["SCRIPT", "FLUSH"]).await;
    let writes = server.info("rdb_changes_since_last_save").await;

    let reader = connect(&url.replace("app:", "reader:"), LONG).await;
    assert_eq!(reader.status("job").await.unwrap().waiters.len(), 1);
    assert_eq!(reader.list("").await.unwrap().len(), 1);
    assert_eq!(server.info("rdb_changes_since_last_save").await, writes);
}
