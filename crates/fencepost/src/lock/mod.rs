//! Mutexes, read-write locks, semaphores and elections: thin faces on one queue of tickets.

pub(crate) mod acquire;
mod acquisition;
pub(crate) mod batch;
pub(crate) mod election;
pub(crate) mod guard;
pub(crate) mod handle;
mod held_ticket;
pub(crate) mod lock_all;
pub(crate) mod mutex;
pub(crate) mod owner;
pub(crate) mod rwlock;
pub(crate) mod semaphore;
pub(crate) mod stamp;
