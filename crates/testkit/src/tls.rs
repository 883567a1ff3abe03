//! A throwaway certificate authority.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyIdMethod, KeyPair, NameConstraints,
    RevokedCertParams, SigningKey, date_time_ymd,
};
use tempfile::TempDir;

/// PEM files that only their owner may read, removed on drop. Keys are PKCS#8.
pub struct Certificates {
    /// The authority's certificate.
    pub ca: PathBuf,
    /// A certificate for `localhost` and `127.0.0.1`.
    pub server_cert: PathBuf,
    /// Its key.
    pub server_key: PathBuf,
    /// That key and certificate in one file.
    pub server_bundle: PathBuf,
    /// A certificate with the common name `client`.
    pub client_cert: PathBuf,
    /// Its key.
    pub client_key: PathBuf,
    authority: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

/// An unusual certificate, with `localhost` as its common name and, unless it says so, no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Oddity {
    /// As `openssl x509 -req` long made them.
    Version1,
    /// The same from an intermediate authority, as in PostgreSQL's manual.
    Version1InChain,
    /// Marked as an authority's, as `openssl req -x509` makes them.
    SelfSigned,
    /// Marked as no authority's.
    SelfSignedLeaf,
    /// Version 3, as MySQL and `keytool` make them.
    CommonNameOnly,
    /// Version 1, and out of date.
    Expired,
    /// Version 1, with our authority's name but another's signature.
    WrongSignature,
    /// Version 1, from a certificate that is no authority's.
    SignedByLeaf,
    /// From another host's self-signed certificate, which is trusted and has no basic constraints.
    SignedByTrustedLeaf,
    /// From an intermediate authority that is limited to other names.
    OutsideConstraint,
    /// From an intermediate authority that is revoked, and is in the authority's file.
    RevokedIntermediate,
    /// Its alternative name is another host's.
    OtherAlternativeName,
    /// For clients only.
    ClientUsage,
    /// For `localhost`, and on a list in the authority's file.
    Revoked,
    /// The same, after an older list that lacks it.
    RevokedLater,
    /// For `localhost`, beside a list that has expired.
    ExpiredList,
}

impl Oddity {
    /// Those that OpenSSL accepts.
    pub const VALID: [Self; 5] = [
        Self::Version1,
        Self::Version1InChain,
        Self::SelfSigned,
        Self::SelfSignedLeaf,
        Self::CommonNameOnly,
    ];
}

/// The files of an [`Oddity`].
pub struct Issued {
    /// What a client has to trust.
    pub root: PathBuf,
    /// The certificate, with its chain.
    pub cert: PathBuf,
    /// Its key.
    pub key: PathBuf,
    /// That key and certificate in one file.
    pub bundle: PathBuf,
}

impl Certificates {
    /// Makes a new authority, with a server's and a client's certificate.
    pub fn generate() -> Self {
        let mut params = params(&format!("test authority {}", fastrand::u32(..)), &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let directory = TempDir::new().unwrap();
        let file = |name| directory.path().join(name);
        let this = Self {
            ca: write(file("ca.crt"), &authority.pem()),
            server_cert: file("server.crt"),
            server_key: file("server.key"),
            server_bundle: file("server.pem"),
            client_cert: file("client.crt"),
            client_key: file("client.key"),
            authority,
            directory,
        };
        this.issue("server", &["localhost", "127.0.0.1"]);
        this.issue("client", &["client"]);
        this
    }

    /// Signs a certificate for `hosts`, and returns its file and its key's.
    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> (PathBuf, PathBuf) {
        let key = KeyPair::generate().unwrap();
        let cert = params(common_name, hosts).signed_by(&key, &self.authority).unwrap().pem();
        let key = key.serialize_pem();
        let file = |extension| self.dir().join(format!("{common_name}.{extension}"));
        write(file("pem"), &format!("{key}{cert}"));
        (write(file("crt"), &cert), write(file("key"), &key))
    }

    /// Makes an unusual certificate. Each can be made once.
    pub fn issue_odd(&self, oddity: Oddity) -> Issued {
        use Oddity::*;
        let key = KeyPair::generate().unwrap();
        let hosts: &[_] = match oddity {
            OtherAlternativeName => &["other.invalid"],
            Revoked | RevokedLater | RevokedIntermediate | ExpiredList | SignedByTrustedLeaf => {
                &["localhost"]
            }
            _ => &[],
        };
        let (mut own, mut between) = (params("localhost", hosts), params("intermediate", &[]));
        own.serial_number = Some(7.into());
        between.serial_number = Some(9.into());
        between.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        match oddity {
            SelfSigned => own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained),
            SelfSignedLeaf | CommonNameOnly => own.is_ca = IsCa::ExplicitNoCa,
            Expired => own.not_after = date_time_ymd(2001, 1, 1),
            SignedByLeaf => between.is_ca = IsCa::ExplicitNoCa,
            ClientUsage => own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth],
            OutsideConstraint => {
                let permitted_subtrees = vec![GeneralSubtree::DnsName("other.invalid".into())];
                between.name_constraints =
                    Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
            }
            _ => {}
        }
        let between =
            CertifiedIssuer::signed_by(between, KeyPair::generate().unwrap(), &self.authority);
        let (between, mut root) = (between.unwrap(), self.authority.pem());
        let cert = match oddity {
            Version1 | Expired => version_1(&own, &key, &self.authority, self.authority.key()),
            WrongSignature => version_1(&own, &key, &self.authority, &key),
            Version1InChain | SignedByLeaf => {
                version_1(&own, &key, &between, between.key()) + &between.pem()
            }
            OutsideConstraint => own.signed_by(&key, &between).unwrap().pem() + &between.pem(),
            RevokedIntermediate => {
                let lists = [self.revoke(9, 2001, 4000), list(&between, 8, 2001, 4000)];
                root += &[between.pem(), lists.concat()].concat();
                own.signed_by(&key, &between).unwrap().pem() + &between.pem()
            }
            SignedByTrustedLeaf => {
                let other = params("other.invalid", &["other.invalid"]);
                let other = CertifiedIssuer::self_signed(other, KeyPair::generate().unwrap());
                let other = other.unwrap();
                root = other.pem();
                own.signed_by(&key, &other).unwrap().pem()
            }
            SelfSigned | SelfSignedLeaf => {
                root = own.self_signed(&key).unwrap().pem();
                root.clone()
            }
            _ => own.signed_by(&key, &self.authority).unwrap().pem(),
        };
        match oddity {
            Revoked => root += &self.revoke(7, 2001, 4000),
            RevokedLater => {
                root += &[self.revoke(8, 2001, 4000), self.revoke(7, 2002, 4000)].concat()
            }
            ExpiredList => root += &self.revoke(8, 2001, 2002),
            _ => {}
        }
        let key = key.serialize_pem();
        let file =
            |extension, pem: &str| write(self.dir().join(format!("{oddity:?}.{extension}")), pem);
        Issued {
            root: file("root", &root),
            cert: file("crt", &cert),
            key: file("key", &key),
            bundle: file("pem", &format!("{key}{cert}")),
        }
    }

    fn revoke(&self, serial: u64, from: i32, until: i32) -> String {
        list(&self.authority, serial, from, until)
    }

    /// What the files of the authority, the client's certificate and its key hold.
    pub fn in_memory(&self) -> [Vec<u8>; 3] {
        [&self.ca, &self.client_cert, &self.client_key].map(|file| std::fs::read(file).unwrap())
    }

    /// The directory that holds the files.
    pub fn dir(&self) -> &Path {
        self.directory.path()
    }
}

/// A list of one revoked certificate, which is valid from one year until another.
fn list(issuer: &Issuer<'_, KeyPair>, serial: u64, from: i32, until: i32) -> String {
    let revoked = RevokedCertParams {
        serial_number: serial.into(),
        revocation_time: date_time_ymd(2001, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let list = CertificateRevocationListParams {
        this_update: date_time_ymd(from, 1, 1),
        next_update: date_time_ymd(until, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: KeyIdMethod::Sha256,
    };
    list.signed_by(issuer).unwrap().pem().unwrap()
}

fn params(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| (*host).to_owned()).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

/// rcgen and newer OpenSSL make only version 3. Without extensions, the version is all that differs.
fn version_1(
    params: &CertificateParams,
    key: &KeyPair,
    issuer: &Issuer<'_, KeyPair>,
    signer: &KeyPair,
) -> String {
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    let certificate = params.signed_by(key, issuer).unwrap();
    let fields = content(content(certificate.der())).strip_prefix(&VERSION_3).unwrap();
    // It follows the serial number, and is repeated beside the signature.
    let algorithm = &fields[2 + usize::from(fields[1])..];
    let algorithm = &algorithm[..2 + usize::from(algorithm[1])];
    let signed = element(0x30, fields);
    let signature = element(0x03, &[&[0][..], &signer.sign(&signed).unwrap()].concat());
    let text =
        BASE64_STANDARD.encode(element(0x30, &[&signed[..], algorithm, &signature].concat()));
    let lines: Vec<_> = text.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

/// What the first DER element holds, if that is from 128 to 65,535 bytes.
fn content(der: &[u8]) -> &[u8] {
    let (length, rest) = der[2..].split_at(usize::from(der[1] & 0x7f));
    &rest[..length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte))]
}

fn element(tag: u8, content: &[u8]) -> Vec<u8> {
    let header = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, content].concat()
}

fn write(path: PathBuf, pem: &str) -> PathBuf {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path).unwrap();
    file.write_all(pem.as_bytes()).unwrap();
    path
}
