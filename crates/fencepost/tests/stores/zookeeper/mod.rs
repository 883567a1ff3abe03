//! ZooKeeper: its ensembles, its access control, and Curator and kazoo beside us.

mod access;
mod breaking;
mod curator;
mod ensemble;
mod formats;
mod kazoo;
mod late_nodes;
mod login;
mod overflow;
mod permits;
mod requests;
mod scene;
mod sessions;
mod silence;
mod tls;
