//! What a client gives its store to get in, besides the URL.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::base::error::Result;

#[derive(Clone, Default)]
pub(crate) struct Access {
    pub credentials: Option<Arc<dyn Fn() -> BoxFuture<'static, Result<Login>> + Send + Sync>>,
    /// PEM: the only authorities to trust.
    pub tls_roots: Option<Arc<[u8]>>,
    pub tls_identity: Option<TlsIdentity>,
}

/// It takes the place of the URL's user and password.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Login {
    /// `None` keeps the URL's user.
    pub user: Option<String>,
    pub password: String,
}

/// A client certificate with its chain, and its key, both in PEM.
#[derive(Clone)]
pub(crate) struct TlsIdentity {
    pub certificate: Arc<[u8]>,
    pub key: Arc<[u8]>,
}

impl Access {
    /// The login for a connection that is about to be opened, unless the URL's stands.
    pub(crate) async fn login(&self) -> Result<Option<Login>> {
        match &self.credentials {
            Some(credentials) => credentials().await.map(Some),
            None => Ok(None),
        }
    }
}
