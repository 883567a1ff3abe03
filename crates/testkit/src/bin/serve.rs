//! Starts a store for a program in another language: prints its URL, and stops it when the standard
//! input ends.
//!
//! `serve STORE` starts the server that the tests use, and `serve STORE --measured` the benchmarks'.

use std::io;

use testkit::deployment::Deployment;
use testkit::stores::Store;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let server: Box<dyn Deployment> = match &arguments[..] {
        [store] => Store::named(store).start().await,
        [store, flag] if flag == "--measured" => (Store::named(store).benchmark.start)().await,
        _ => return Err(io::Error::other("usage: serve STORE [--measured]")),
    };
    println!("{}", server.url());
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
