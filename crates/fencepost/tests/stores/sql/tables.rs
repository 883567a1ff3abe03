//! Making the tables, the rights on them, and what they hold.

use fencepost::{Mode, SqlDialect, schema};

use super::support::*;

on_each_server!(and_local:
    calls_that_only_read_make_nothing,
    many_clients_make_the_tables_at_once,
    a_row_that_cannot_be_read_fails_only_its_own_name,
    a_dropped_table_is_made_again_and_tokens_still_rise,
    format_1_still_opens,
    a_newer_format_is_refused,
    a_broken_ticket_keeps_its_place_until_it_expires,
    a_hundred_thousand_locks_are_listed,
    expired_tickets_of_an_unused_name_are_removed,
    interrupted_runs_are_found_on_every_page_of_records,
);

mod rights {
    use super::*;

    on_each_server!(
        a_user_who_cannot_create_tables_is_told_of_the_schema_and_can_use_it,
        a_user_who_can_only_read_sees_the_locks_and_is_told_the_rights,
    );
}

async fn calls_that_only_read_make_nothing(place: Place) {
    let reader = connect(&place.url(), LONG).await;
    reader.ping().await.unwrap();
    assert!(reader.status("stock").await.unwrap().holders.is_empty());
    assert!(reader.list("").await.unwrap().is_empty());
    assert!(reader.interrupted_runs().await.unwrap().is_empty());
    if place.kind == Kind::Sqlite {
        assert_eq!(place.directory().read_dir().unwrap().count(), 0);
    } else {
        let name = place.database().name();
        let tables = format!(
            "SELECT count(*) FROM information_schema.tables WHERE table_schema IN ('public', '{name}')"
        );
        assert_eq!(place.database().number(&tables).await, 0);
    }
    let _guard = place.client().await.mutex("stock").lock().await.unwrap();
    assert_eq!(reader.list("").await.unwrap().len(), 1);
}

async fn a_row_that_cannot_be_read_fails_only_its_own_name(place: Place) {
    let client = place.client().await;
    place.crowd(1, "concat('job/', n)").await;
    place.execute("UPDATE fencepost_tickets SET kind = -7 WHERE serial = 3").await;
    let attempts = (0..40).map(|number| client.mutex(format!("job/{number}")).try_lock());
    let mut outcomes = futures_util::future::join_all(attempts).await;
    assert_fails(outcomes.remove(3), ErrorKind::Incompatible, "client 1 and serial 3");
    let guards: Vec<_> = outcomes.into_iter().filter_map(Result::unwrap).collect();
    assert_eq!(guards.len(), 30);
    assert_eq!(client.list("job/").await.unwrap().len(), 39);
    assert_fails(client.status("job/3").await, ErrorKind::Incompatible, "delete the row");
}

async fn many_clients_make_the_tables_at_once(place: Place) {
    let url = place.url();
    let starts = (0..12).map(async |_| {
        let client = Client::builder(&url).lease(LONG).connect().await?;
        client.mutex("stock").lock().await?.release().await?;
        Ok::<_, Error>(run_once(&client, "key").await.is_replayed())
    });
    let replayed = try_join_all(starts).await.unwrap();
    assert_eq!(replayed.iter().filter(|replayed| !**replayed).count(), 1);
}

async fn a_dropped_table_is_made_again_and_tokens_still_rise(place: Place) {
    let client = place.client().await;
    let first = client.mutex("stock").lock().await.unwrap();
    place.execute("DROP TABLE fencepost_tickets; DROP TABLE fencepost_counters").await;
    let second = wait::within("it locks again", client.mutex("stock").lock()).await.unwrap();
    assert!(second.token() > first.token());
    assert_eq!(first.release().await.unwrap_err().kind(), ErrorKind::Lost);
}

async fn format_1_still_opens(place: Place) {
    let rows = include_str!("../../fixtures/sql-v1/rows.sql");
    match place.kind {
        Kind::Postgres => {
            place.execute(include_str!("../../fixtures/sql-v1/postgres.sql")).await;
            place.execute(&rows.replace("x'", r"'\x")).await;
        }
        Kind::MySql => {
            place.execute(include_str!("../../fixtures/sql-v1/mysql.sql")).await;
            place.execute(rows).await;
        }
        Kind::Sqlite => {
            let file = include_bytes!("../../fixtures/sql-v1/local.db");
            std::fs::write(place.directory().join("fencepost.db"), file).unwrap();
        }
    }
    let client = place.client().await;
    let status = client.status("stock").await.unwrap();
    let ([holder], [waiter]) = (&status.holders[..], &status.waiters[..]) else {
        panic!("{status:?}")
    };
    assert_eq!((holder.mode, waiter.mode), (Mode::Exclusive, Mode::Shared));
    assert_eq!((holder.host.as_deref(), holder.pid), (Some("web-1"), Some(4242)));
    assert_eq!(holder.label.as_deref(), Some("checkout"));
    assert!(client.rwlock("stock").try_read().await.unwrap().is_none());

    client.break_lock("stock", holder.token.unwrap()).now().await.unwrap().unwrap();
    let reader = client.rwlock("stock").try_read().await.unwrap().unwrap();
    assert!(u64::from(reader.token()) > 9_000_000_000_000_000_002);

    let exports = client.semaphore("exports", 2);
    let _second = exports.try_acquire().await.unwrap().unwrap();
    assert!(exports.try_acquire().await.unwrap().is_none());
    assert_eq!(run_once(&client, "payment-1").await, Outcome::Replayed("credited".into()));
}

/// Its holder is a bare row, and so knows no more of breaking than a client of any version.
async fn a_broken_ticket_keeps_its_place_until_it_expires(place: Place) {
    let client = place.client().await;
    place.crowd(1, "concat('job/', n)").await;
    // The least serial of all once it is broken, and an ordinary one.
    for name in ["job/0", "job/7"] {
        let token = client.status(name).await.unwrap().holders[0].token.unwrap();
        for _ in 0..2 {
            client.break_lock(name, token).await.unwrap().unwrap();
        }
        let holders = client.status(name).await.unwrap().holders;
        assert!(matches!(&holders[..], [it] if it.broken && it.token == Some(token)));
        assert!(client.mutex(name).try_lock().await.unwrap().is_none());

        place.execute("UPDATE fencepost_tickets SET expires = 0 WHERE serial < 0").await;
        client.mutex(name).try_lock().await.unwrap().unwrap().release().await.unwrap();
    }
    assert_eq!(client.list("").await.unwrap().len(), 8);
}

async fn a_newer_format_is_refused(place: Place) {
    place.client().await.close().await.unwrap();
    place.execute("INSERT INTO fencepost_format VALUES (2)").await;
    assert_fails(Client::connect(place.url()).await, ErrorKind::Incompatible, "format version 2");
}

async fn a_hundred_thousand_locks_are_listed(place: Place) {
    let client = place.client().await;
    place.crowd(5, "concat('job/', n)").await;
    let listed = client.list("").await.unwrap();
    assert_eq!(listed.len(), 100_000);
    assert!(listed.iter().all(|status| status.holders.len() == 1));
    assert_eq!(client.list("job/999").await.unwrap().len(), 111);
}

async fn interrupted_runs_are_found_on_every_page_of_records(place: Place) {
    let client = place.client().await;
    let crash = async |_| -> Result<(), Error> { std::panic::resume_unwind(Box::new(())) };
    tokio::spawn(client.once("recharge", "key").run(crash)).await.unwrap_err();
    let found = || async { client.interrupted_runs().await.unwrap().pop() };
    let run = wait::until_some("it is interrupted", found).await;

    let prefix = &run.lock_name()[..run.lock_name().len() - 64];
    let padding = format!("substr('{}', 1, 64 - length(concat(n)))", "0".repeat(64));
    place.crowd(4, &format!("concat('{prefix}', {padding}, n)")).await;
    let copies = "INSERT INTO fencepost_records SELECT t.name, r.version, r.expires, \
        CASE WHEN t.serial % 5000 IN (0, 1, 4999) THEN r.body ELSE t.name END \
        FROM fencepost_tickets AS t, fencepost_records AS r WHERE t.client = 4";
    place.execute(&format!("{copies}; DELETE FROM fencepost_tickets")).await;
    assert_eq!(client.interrupted_runs().await.unwrap().len(), 7);
}

async fn expired_tickets_of_an_unused_name_are_removed(place: Place) {
    place.client().await;
    place.crowd(2, "concat('job/', n)").await;
    place.execute("UPDATE fencepost_tickets SET expires = 0 WHERE serial > 0").await;
    let client = place.client().await;
    attempt(&client).await.unwrap();
    // Whatever is still stored comes to life again.
    place.execute("UPDATE fencepost_tickets SET expires = 32503680000000000").await;
    assert_eq!(client.list("").await.unwrap().len(), 1);
}

async fn a_user_who_cannot_create_tables_is_told_of_the_schema_and_can_use_it(place: Place) {
    const RIGHTS: &str = "SELECT, INSERT, UPDATE, DELETE";
    if place.kind == Kind::Postgres {
        // That is the default from version 15 on.
        place.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC").await;
    }
    let (url, _) = place.user(RIGHTS).await;
    assert_fails(first_write(&url).await, ErrorKind::Refused, "fencepost schema");

    assert!(findings(&connect(&url, LONG).await).await.contains(&"rights"));

    let dialect: SqlDialect = place.url().parse().unwrap();
    place.execute(&schema(dialect).repeat(2)).await;
    let client = connect(&place.user(RIGHTS).await.0, LONG).await;
    client.mutex("stock").lock().await.unwrap().release().await.unwrap();
    assert!(!run_once(&client, "key").await.is_replayed());
    assert!(!findings(&client).await.contains(&"rights"));
}

async fn a_user_who_can_only_read_sees_the_locks_and_is_told_the_rights(place: Place) {
    let _guard = place.client().await.mutex("stock").lock().await.unwrap();
    let client = connect(&place.user("SELECT").await.0, LONG).await;
    assert_eq!(client.list("").await.unwrap().len(), 1);
    assert_fails(client.mutex("other").lock().await, ErrorKind::Refused, "denied");
    assert_fails(client.force_break("stock").await, ErrorKind::Refused, "denied");
    assert!(findings(&client).await.contains(&"rights"));
}
