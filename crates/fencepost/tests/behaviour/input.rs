//! Bad input is refused with its cause, and input as people paste it works.

use std::fmt::Debug;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_bad_request_is_refused_before_anything_is_stored).on_each_primitive(),
        case!(a_bad_setting_is_refused),
        case!(a_pasted_url_reaches_the_same_store),
        case!(the_shortest_and_the_longest_lease_are_accepted),
        case!(nothing_that_prints_shows_the_password).needs(Need::Server),
    ]
}

#[track_caller]
fn assert_invalid<T: Debug>(outcome: fencepost::Result<T>, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(error.to_string().contains(cause), "{error} does not say {cause:?}");
}

async fn a_bad_request_is_refused_before_anything_is_stored(env: Env) {
    let client = env.client().await;
    let (long, wide) = ("x".repeat(513), "é".repeat(257));
    for (name, cause) in
        [("", "empty"), (&long, "512"), (&wide, "512"), ("fencepost:x", "reserved")]
    {
        assert_invalid(env.primitive.acquire(&client, name).await, cause);
        assert_invalid(env.primitive.try_acquire(&client, name).await, cause);
        assert_invalid(client.status(name).await, cause);
        assert_invalid(client.force_break(name).await, cause);
    }
    assert_invalid(env.lock(&client).label("x".repeat(1025)).await, "label");
    assert_invalid(env.lock(&client).expire_after(Duration::ZERO).await, "expire_after");
    assert_invalid(client.semaphore(NAME, 0).acquire().await, "limit");
    env.until_clean().await;
}

async fn a_bad_setting_is_refused(env: Env) {
    assert_invalid(env.builder().lease(ms(499)).connect().await, "too short");
    assert_invalid(env.builder().lease(Duration::MAX).connect().await, "too long");
    assert_invalid(env.builder().namespace("a:b").connect().await, "namespace");

    let url = env.url();
    let separator = if url.contains('?') { '&' } else { '?' };
    assert_invalid(Client::connect(format!("{url}{separator}colour=red")).await, "colour");
    assert_invalid(Client::connect(format!("no{url}")).await, "unknown scheme");
    assert_invalid(Client::connect(" ").await, "scheme");
}

async fn a_pasted_url_reaches_the_same_store(env: Env) {
    let _guard = env.lock(env.observer().await).await.unwrap();
    let url = env.url();
    let (scheme, rest) = url.split_once(':').unwrap();
    let pasted = Client::builder(format!(" \t{}:{rest} \r\n", scheme.to_uppercase()));
    let client = pasted.namespace(env.namespace()).connect().await.unwrap();
    assert!(env.try_lock(&client).await.unwrap().is_none());
}

async fn the_shortest_and_the_longest_lease_are_accepted(env: Env) {
    for lease in [ms(500), secs(24 * 60 * 60)] {
        let client = env.client_with(lease).await;
        let guard = wait::within("a grant", patiently(|| env.lock(&client))).await;
        assert!(guard.remaining() < client.lease());
        drop(guard);
        env.until_queue(0, 0).await;
    }
}

async fn nothing_that_prints_shows_the_password(env: Env) {
    let url = env.url();
    let (scheme, rest) = url.split_once("://").unwrap();
    let hosts = rest.split_once('@').map_or(rest, |(_, hosts)| hosts);
    let builder = Client::builder(format!("{scheme}://stranger:hunter2@{hosts}"));
    let mut printed = format!("{builder:?}");
    match builder.connect().await {
        // A server that asks for no password may take any.
        Ok(client) => printed += &format!("{client:?} {:?}", client.mutex(NAME).lock()),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
            printed += &format!("{error} {error:?}");
        }
    }
    assert!(!printed.contains("hunter2"), "{printed}");
}
