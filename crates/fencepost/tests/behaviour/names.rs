//! Names are bytes: each is a lock of its own, and none is anything but data.

use futures_util::future::join_all;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(names_that_look_alike_are_different_locks).on_each_primitive(),
        case!(names_without_a_namespace_are_data_too),
        case!(a_path_and_its_children_are_different_locks).on_each_primitive(),
        case!(the_longest_name_fits_beside_the_longest_namespace),
        case!(namespaces_keep_one_name_apart),
    ]
}

#[rustfmt::skip]
const ODD: &[&str] = &[
    "a", "A", "a ", " a", " ", "a\0", "a\0b", "a\n", "a\r\nb", "\t", "\u{1b}[2J", "\u{7f}",
    "é", "e\u{301}", "e", "ß", "ss", "锁", "🔒", "🔑", "\u{feff}a", "\u{e000}", "\u{ffff}",
    ".", "..", "../a", "a/", "a//", "a/b", "a%2Fb", "a%2fb", "%", "%00", "a\\b", "a:b", "a+b",
    "a b", "{a}", "{a}b", "*", "?", "[a]", "_", "'", "\"", "`", "a'; --", "$1", "${a}", "]]",
    "0", "00", "-1", "1e3", "nil", "NULL", "zookeeper",
];
const BROKEN_HASH_TAGS: &[&str] = &["{", "}", "{}", "a{b", "a}b", "}{", "{}a{b}"];

async fn odd_names(env: &Env) -> Vec<&'static str> {
    if !env.recipe.refuses_stray_braces {
        return [ODD, BROKEN_HASH_TAGS].concat();
    }
    let refused = env.primitive.try_acquire(env.observer().await, "a{b").await;
    assert_eq!(kind_of(refused), ErrorKind::Invalid);
    ODD.to_vec()
}

/// Holds them all at once, which fails if two are one lock, and then checks that each is held.
async fn assert_distinct(primitive: Primitive, a: &Client, b: &Client, names: &[&str]) {
    let mut guards = Vec::new();
    for name in names {
        let guard = primitive.rival().try_acquire(a, name).await;
        let guard = guard.unwrap_or_else(|error| panic!("{name:?}: {error}"));
        guards.push(guard.unwrap_or_else(|| panic!("{name:?} is the same lock as an earlier one")));
    }
    let is_held = async |(name, guard): (&&str, &Guard)| {
        assert!(primitive.try_acquire(b, name).await.unwrap().is_none(), "{name:?} is free");
        let status = b.status(name).await.unwrap();
        let tokens: Vec<_> = status.holders.iter().map(|holder| holder.token).collect();
        assert_eq!((status.name.as_str(), tokens), (*name, vec![Some(guard.token())]));
    };
    for (names, guards) in names.chunks(8).zip(guards.chunks(8)) {
        join_all(names.iter().zip(guards).map(is_held)).await;
    }
    let listed: Vec<_> = b.list("").await.unwrap().into_iter().map(|status| status.name).collect();
    for (name, guard) in names.iter().zip(guards) {
        assert!(listed.iter().any(|listed| listed == name), "{name:?} is not listed");
        guard.release().await.unwrap_or_else(|error| panic!("{name:?}: {error}"));
    }
}

async fn names_that_look_alike_are_different_locks(env: Env) {
    assert_distinct(
        env.primitive,
        &env.client().await,
        env.observer().await,
        &odd_names(&env).await,
    )
    .await;
}

/// The only case that works outside its namespace, so it has these names to itself.
async fn names_without_a_namespace_are_data_too(env: Env) {
    let client = Client::builder(env.url()).lease(LONG).connect().await.unwrap();
    assert_distinct(env.primitive, &client, &client, &odd_names(&env).await).await;
}

async fn a_path_and_its_children_are_different_locks(env: Env) {
    let names = ["/a/b", "/a", "/a/b/c", "/a/B", "a/b", "/a b/é"];
    assert_distinct(env.primitive, &env.client().await, env.observer().await, &names).await;
}

async fn the_longest_name_fits_beside_the_longest_namespace(env: Env) {
    let namespace = format!("{:x<64}", env.namespace());
    let client = env.builder().namespace(namespace).connect().await.unwrap();
    let names = ["x".repeat(512), "x".repeat(511) + "y", "🔒".repeat(128), "%".repeat(512)];
    assert_distinct(env.primitive, &client, &client, &names.each_ref().map(String::as_str)).await;
}

async fn namespaces_keep_one_name_apart(env: Env) {
    let ours = env.client().await;
    let longer = format!("{}x", env.namespace());
    let theirs = env.builder().namespace(longer).connect().await.unwrap();
    for name in [NAME, "/stock"] {
        let _theirs = theirs.mutex(name).lock().await.unwrap();
        assert!(ours.list("").await.unwrap().is_empty());
        assert!(ours.force_break(name).await.unwrap().is_empty());
        ours.mutex(name).try_lock().await.unwrap().unwrap().release().await.unwrap();
    }
}
