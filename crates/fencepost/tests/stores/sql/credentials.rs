//! Logins that change while a client runs.

use std::sync::{Arc, Mutex};

use super::support::*;
use crate::steps::{SHORT, assert_renewed, lock};

on_each_server!(a_lock_stays_held_while_its_login_rotates);

async fn a_lock_stays_held_while_its_login_rotates(place: Place) {
    let rival = place.client().await;
    let rights = "SELECT, INSERT, UPDATE, DELETE";
    let ((_, first), (_, second)) = (place.user(rights).await, place.user(rights).await);
    let vault = Arc::new(Mutex::new(Ok((String::new(), "secret"))));
    let asked = vault.clone();
    let proxy = testkit::proxy::Proxy::start(place.database().address());
    let client = Client::builder(place.database().through(proxy.address()).url_as(&first, "stale"))
        .credentials(move || std::future::ready(asked.lock().unwrap().clone()))
        .lease(SHORT);
    let client = client.connect().await.unwrap();
    let guard = lock(&client, "job").await;

    let change = if place.kind == Kind::Postgres { "PASSWORD" } else { "IDENTIFIED BY" };
    for (user, given, password) in [(&first, "", "secret 2"), (&second, &*second, "secret 3")] {
        place.execute(&format!("ALTER USER {first} {change} 'unknown'")).await;
        place.execute(&format!("ALTER USER {user} {change} '{password}'")).await;
        *vault.lock().unwrap() = Ok((given.to_owned(), password));
        proxy.reset();
        wait::until("it logs in again", || async { client.ping().await.is_ok() }).await;
    }
    assert_renewed(&guard).await;
    assert!(rival.mutex("job").try_lock().await.unwrap().is_none());
    guard.release().await.unwrap();

    *vault.lock().unwrap() = Err("the vault is sealed");
    proxy.reset();
    wait::until("the cause is told", || async {
        client.ping().await.is_err_and(|it| it.is_transient() && it.to_string().contains("sealed"))
    })
    .await;
}
