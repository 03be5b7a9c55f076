//! HTTPS: the certificate and its key, which may be renewed while the server runs.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytes;
use prometheus::IntGauge;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{Error, ServerConfig, crypto};
use tokio_rustls::server::TlsStream;
use vllm_inferencer::Result;

use crate::server::reload::{NamedFile, Problem, Reloaded};

/// The first byte that a TLS client sends.
pub const HANDSHAKE: u8 = 0x16;

/// The most encrypted bytes that wait for the socket: one record.
const LARGEST_UNSENT: usize = 16 << 10;

/// The memory of a connection's TLS. rustls holds up to 64 KiB of a handshake, and afterwards a received record,
/// its plaintext and [`LARGEST_UNSENT`].
pub const TLS_BYTES: usize = 72 << 10;

/// The files' indices in a [`Problem`].
const CERTIFICATE: usize = 0;
const KEY: usize = 1;

pub struct Tls(Reloaded<ServerConfig>);

impl Tls {
    /// `rejected` is 1 while renewed files are bad.
    pub fn new(certificate: &Path, key: &Path, rejected: IntGauge) -> Result<Self> {
        let files = [("tls_cert", certificate), ("tls_key", key)];
        let files = files.map(|(option, path)| NamedFile { option, path: path.into() });
        Reloaded::follow("certificate", files, rejected, configure).map(Self)
    }

    /// The handshake, with the latest certificate.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
    ) -> std::io::Result<TlsStream<S>> {
        let acceptor = TlsAcceptor::from(self.0.get());
        acceptor.accept_with(socket, |tls| tls.set_buffer_limit(Some(LARGEST_UNSENT))).await
    }
}

/// No message quotes a file, since either may hold the key.
fn configure(files: &[Vec<u8>; 2]) -> Result<ServerConfig, Problem> {
    let problem = |index, text: &str| Problem(index, text.into());
    let pem = |index: usize| {
        let mut text = Vec::new();
        let read = DecodeReaderBytes::new(&files[index][..]).read_to_end(&mut text);
        read.map(|_| text).map_err(|error| Problem(index, error.to_string()))
    };
    let chain = CertificateDer::pem_slice_iter(&pem(CERTIFICATE)?).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| {
        let text = "it has no whole PEM block that starts with -----BEGIN CERTIFICATE-----. Give the signed \
                    certificate, not its key or its request. openssl x509 -inform der converts a binary one";
        problem(CERTIFICATE, text)
    })?;
    let key = PrivateKeyDer::from_pem_slice(&pem(KEY)?).map_err(|_| {
        problem(KEY, "it must be PEM, with a private key that has no passphrase. openssl pkey -in FILE removes one")
    })?;
    let configured =
        ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    let mut config = configured.map_err(|error| match error {
        Error::InconsistentKeys(_) => {
            problem(KEY, "it is not the key of the first certificate in --tls-cert, which must be the server's own")
        }
        Error::InvalidCertificate(_) => problem(
            CERTIFICATE,
            "its first certificate is not valid X.509 version 3: issue it again, with a subjectAltName",
        ),
        _ => problem(KEY, "it must be plain RSA of 2,048 bits or more, ECDSA on P-256, P-384 or P-521, or Ed25519"),
    })?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}
