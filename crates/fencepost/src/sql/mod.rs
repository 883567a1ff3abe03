//! What the SQL stores and a user's transaction share: the dialects, the meaning of error codes,
//! and the tables. Nothing here does I/O.

pub(crate) mod dialect;
pub(crate) mod fault;
pub(crate) mod schema;
pub(crate) mod schemas;
pub(crate) mod store_tables;
pub(crate) mod transaction_tables;
