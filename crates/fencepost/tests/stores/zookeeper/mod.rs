//! ZooKeeper: its ensembles, its access control, and Curator and kazoo beside us.

mod access;
mod breaking;
mod curator;
mod ensemble;
mod formats;
mod kazoo;
mod login;
mod overflow;
mod requests;
mod scene;
mod sessions;
