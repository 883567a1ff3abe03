//! The layer, through a real axum server.

mod faults;
mod keys;
mod limits;
mod replay;
mod server;
mod service;
mod wire;
