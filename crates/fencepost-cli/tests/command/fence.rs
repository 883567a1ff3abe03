//! The manual's psql recipe, against a holder that uses the library.

use fencepost::{Client, transaction};
use testkit::sql::{Postgres, Server, Settings};

use crate::host::Host;

/// The block of docs/formats/transactions.md that starts with this line.
fn documented(first_line: &str) -> &'static str {
    let page = include_str!("../../../../docs/formats/transactions.md");
    let block = &page[page.find(&format!("\n{first_line}\n")).unwrap()..];
    block.split("```").next().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql: run scripts/test"]
async fn the_recipe_fences_the_row_that_the_library_does_under_a_namespace() {
    let server = Postgres::launch(Settings::quick()).await;
    let (database, url) = (server.database(), server.database().url());
    let pool = sqlx::PgPool::connect(&url).await.unwrap();
    transaction::create_tables(&pool).await.unwrap();
    database.execute("CREATE TABLE sales (id serial)").await;
    let client = Client::builder(&url).namespace("shop").connect().await.unwrap();

    let host = Host::on(&url);
    let statement =
        documented("-- PostgreSQL").replace(":name", ":'name'").replace(":issuer", ":'issuer'");
    host.write("fence.sql", &(statement + r"\gset"));
    host.write("work.sql", "INSERT INTO sales DEFAULT VALUES;");
    let recipe = format!("DATABASE_URL='{url}'{}", documented("# Under fencepost run"));
    host.write("recipe", &recipe);
    host.write("by-name", &recipe.replace("FENCEPOST_LOCK", "FENCEPOST_NAME"));

    let cases = [
        ("run stock/42", "recipe"),
        ("run stock/42", "by-name"),
        ("run /stock", "by-name"),
        ("once day", "recipe"),
    ];
    for (sold, (lock, script)) in (1..).zip(cases) {
        // Its environment stands for a holder that wakes up after its lock has passed on.
        let keep = format!("sh {script} && export -p > stale; exit 3");
        host.call(&format!("{lock} --namespace shop -- sh -c '{keep}'")).exits(3);
        let mut tx = pool.begin().await.unwrap();
        match lock.split_once(' ').unwrap() {
            ("run", name) => client.mutex(name).lock().await.unwrap().fence(&mut tx).await.unwrap(),
            (_, key) => {
                let fence = async |attempt: fencepost::once::Attempt| attempt.fence(&mut tx).await;
                client.once("fencepost once", key).run(fence).await.map(drop).unwrap()
            }
        }
        tx.commit().await.unwrap();
        host.shell(&format!(". ./stale; sh {script}")).finish().exits(3).says("no rows");
        assert_eq!(database.number("SELECT count(*) FROM sales").await, sold, "{lock} {script}");
    }
}
