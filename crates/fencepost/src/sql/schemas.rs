//! Finds tables in any schema of a PostgreSQL database.
//!
//! A search path differs between roles, and leaks between the clients of a pooler. Clients that
//! went by it alone would each make a set of tables, and not exclude each other.

/// The comment on a table of a set that a URL asked for, beside the database's first.
const EXTRA: &str = "fencepost: only for URLs that name this schema";

/// A query with a row for each schema that has any of `tables`: `nspname`, and `is_extra` if the
/// set there was made on purpose beside another.
pub(crate) fn holding(tables: &[&str]) -> String {
    format!(
        "SELECT nspname::text, \
         bool_or(obj_description(c.oid, 'pg_class') IS NOT DISTINCT FROM '{EXTRA}') AS is_extra \
         FROM pg_catalog.pg_class AS c JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace \
         WHERE relname IN ('{}') AND relkind IN ('r', 'p') AND relpersistence <> 't' \
         GROUP BY nspname",
        tables.join("','"),
    )
}

/// A statement that marks the set to which `table` belongs as an extra one.
pub(crate) fn marking(table: &str) -> String {
    format!("COMMENT ON TABLE {table} IS '{EXTRA}';")
}

/// Quotes a name so that nothing in it but letters, digits and `_` reaches a statement as it is.
pub(crate) fn identifier(name: &str) -> String {
    let characters = name.chars().map(|character| match character {
        'a'..='z' | 'A'..='Z' | '0'..='9' | '_' => character.to_string(),
        _ => format!(r"\+{:06x}", u32::from(character)),
    });
    format!("U&\"{}\"", characters.collect::<String>())
}
