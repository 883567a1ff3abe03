//! Guards what is released: programs that follow its docs, and its command beside ours.

mod beside;
mod frozen;
mod support;
