//! ZooKeeper's errors as ours.

use zookeeper_client as zk;

use crate::base::error::{Error, ErrorKind, Result};

/// The transport has no name for this code.
const EPHEMERAL_IN_LOCAL_SESSION: i32 = -120;

/// The server takes any password, and makes another login of each.
const OWNED_BY_ANOTHER: &str = "; that node or one above it belongs to another login. Check the \
    URL's user and password. If they are right, a client with a mistyped password may have made \
    it: as that login or as the server's superuser, give it to this one with `setAcl -R`";

const LOGIN_REFUSED: &str = "; check the user and password. If zkCli logs in with a JAAS file, \
    add auth=sasl to the URL, and use a user of the server's DigestLoginModule, which a recent \
    server takes only with fips-mode=false. Kerberos is not supported";

pub(super) trait Explain<T> {
    /// Turns a failure into ours. `action` and `path` complete "ZooKeeper would not ...".
    fn explain(self, action: &str, path: &str) -> Result<T>;

    /// The same, but a missing node is `None`.
    fn if_there(self, action: &str, path: &str) -> Result<Option<T>>;
}

impl<T, E: Into<zk::Error>> Explain<T> for Result<T, E> {
    fn explain(self, action: &str, path: &str) -> Result<T> {
        self.map_err(|error| translate(error.into(), action, path))
    }

    fn if_there(self, action: &str, path: &str) -> Result<Option<T>> {
        match self.map_err(Into::into) {
            Err(zk::Error::NoNode) => Ok(None),
            outcome => outcome.map(Some).explain(action, path),
        }
    }
}

pub(super) fn translate(error: zk::Error, action: &str, path: &str) -> Error {
    use zk::Error::*;
    let (kind, advice) = match error {
        NoAuth => (ErrorKind::Refused, OWNED_BY_ANOTHER),
        InvalidAcl => (ErrorKind::Refused, "; acl=creator needs a login that the server takes"),
        AuthFailed => (ErrorKind::Refused, LOGIN_REFUSED),
        UnexpectedErrorCode(EPHEMERAL_IN_LOCAL_SESSION) => {
            (ErrorKind::Refused, "; sessions are local, so set localSessionsUpgradingEnabled=true")
        }
        BadArguments(_) | NoChildrenForEphemerals => (ErrorKind::Invalid, ""),
        Unimplemented => (ErrorKind::Store, "; fencepost needs ZooKeeper 3.5.8 or later"),
        NoNode | NodeExists | NotEmpty | BadVersion | QuotaExceeded | MarshallingError => {
            (ErrorKind::Store, "")
        }
        NoHosts => return Error::unreachable(format_args!("{path} hung up")).caused_by(error),
        // A reset and silence have no variant of their own, so all else is "outcome unknown".
        _ => return Error::unreachable(&error).caused_by(error),
    };
    Error::new(kind, format!("ZooKeeper would not {action} {path:?}: {error}{advice}"))
        .caused_by(error)
}

/// For one name among many. One that is closed to us or of a newer format is left out.
pub(super) fn unless_unreadable<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::Incompatible | ErrorKind::Refused) => {
            tracing::warn!(%error, "a name is left out of the list");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
