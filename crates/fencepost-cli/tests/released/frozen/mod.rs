//! The programs and command lines of the released docs, with the results that they promise.
//!
//! Only hosts, ports and paths differ from the published text. A failure here means that a user's
//! program breaks, so mend the product. If users gain by the break, change the test, and say in
//! CHANGELOG.md what they gain and how to upgrade: `scripts/check-frozen` insists on that.

mod command;
mod front_pages;
mod help;
mod http;
mod local;
mod monitoring;
mod readme;
mod redis;
mod run_once;
mod sql;
mod transactions;
mod zookeeper;
