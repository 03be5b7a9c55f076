//! The Hub's files and listings over plain HTTP. hf-hub cannot resume a download or turn Xet off.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, Response, StatusCode, Url};
use tokio::time::timeout;

use super::environment::Environment;
use super::failure::Failure;
use super::listing::{Listing, TreeEntry};
use crate::error::with_causes;

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
const MOST_REDIRECTS: usize = 10;

/// The Hub's pages have 1,000 entries, of about 300 bytes each.
const MOST_PAGES: usize = 200;
const LARGEST_PAGE: usize = 16 << 20;

/// One revision of a repository on the Hub.
pub(super) struct Remote<'a> {
    pub environment: &'a Environment,
    pub id: &'a str,
    pub revision: &'a str,
}

/// The outcome of a `HEAD` request for one file.
pub(super) enum Lookup {
    Found(Metadata),
    /// The Hub's `EntryNotFound`.
    Absent,
    /// A 404 without a reason, which a proxy or a failing mirror sends too.
    Unexplained,
}

/// A file's headers on the Hub.
pub(super) struct Metadata {
    pub commit: String,
    pub checksum: String,
    pub size: Option<u64>,
    pub has_xet: bool,
}

fn broken(error: impl std::error::Error + 'static) -> Failure {
    Failure::Transient(with_causes(&error))
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Remote<'_> {
    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.environment.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    fn file_url(&self, name: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", self.revision]).chain(name.split('/')))
    }

    /// Requests `url` from byte `from` on. A renamed repository redirects within the Hub, and a large file
    /// to the storage host. `HEAD` does not follow the latter, since that redirect has the file's headers.
    async fn send(&self, method: Method, mut url: Url, from: u64) -> Result<Response, Failure> {
        // reqwest would send the token again from the second redirect on.
        let client = Client::builder().user_agent(USER_AGENT).redirect(Policy::none());
        let client = client.build().map_err(broken)?;
        let is_own = |url: &Url| url.origin() == self.environment.endpoint.origin();
        for _ in 0..=MOST_REDIRECTS {
            let mut request =
                client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.environment.token.as_ref().filter(|_| is_own(&url)) {
                request = request.bearer_auth(token);
            }
            if from > 0 {
                request = request.header(RANGE, format!("bytes={from}-"));
            }
            let response = self.in_time(request.send()).await?;
            let next = header(&response, "location")
                .filter(|_| response.status().is_redirection())
                .and_then(|place| url.join(place).ok());
            match next.filter(|next| method == Method::GET || is_own(next)) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(Failure::Transient("the server redirects too many times".into()))
    }

    /// Runs `step` under the stall limit. Errors leave out the URL, which may be signed.
    async fn in_time<T>(
        &self,
        step: impl Future<Output = reqwest::Result<T>>,
    ) -> Result<T, Failure> {
        let limit = self.environment.stall_limit;
        timeout(limit, step)
            .await
            .map_err(|_| Failure::stalled(limit))?
            .map_err(|error| broken(error.without_url()))
    }

    pub async fn describe(&self, name: &str) -> Result<Lookup, Failure> {
        let response = self.send(Method::HEAD, self.file_url(name), 0).await?;
        match (response.status(), header(&response, "x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => return Ok(Lookup::Absent),
            (StatusCode::NOT_FOUND, None) => return Ok(Lookup::Unexplained),
            _ => {}
        }
        check_status(&response)?;
        let text = |name| header(&response, name);
        let own_length = text("content-length").filter(|_| response.status().is_success());
        Ok(Lookup::Found(Metadata {
            commit: text("x-repo-commit").unwrap_or_default().into(),
            checksum: text("x-linked-etag")
                .or(text("etag"))
                .unwrap_or_default()
                .trim_start_matches("W/")
                .trim_matches('"')
                .into(),
            size: text("x-linked-size")
                .or(own_length)
                .and_then(|size| size.parse().ok())
                .filter(|&size| size > 0),
            has_xet: text("x-xet-hash").is_some(),
        }))
    }

    /// Downloads the rest of the file `name` to `path`, and reports its growing length to `progress`.
    pub async fn complete(
        &self,
        name: &str,
        path: &Path,
        size: Option<u64>,
        progress: impl Fn(u64),
    ) -> Result<(), Failure> {
        let mut file = File::options().append(true).create(true).open(path)?;
        let mut done = file.metadata()?.len();
        if size.is_some_and(|size| done >= size) {
            return Ok(());
        }
        let mut response = self.send(Method::GET, self.file_url(name), done).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(());
        }
        check_status(&response)?;
        // A server may ignore the range.
        if !header(&response, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {done}-")))
        {
            file.set_len(0)?;
            done = 0;
        }
        while size.is_none_or(|size| done <= size)
            && let Some(piece) = self.in_time(response.chunk()).await?
        {
            file.write_all(&piece)?;
            done += piece.len() as u64;
            progress(done);
        }
        Ok(())
    }

    /// The first `count` bytes of the file `name`, or all if it has fewer.
    pub async fn start_of(&self, name: &str, count: usize) -> Result<Vec<u8>, Failure> {
        let mut response = self.send(Method::GET, self.file_url(name), 0).await?;
        check_status(&response)?;
        let mut body = self.body(&mut response, count).await?;
        body.truncate(count);
        Ok(body)
    }

    /// Reads the body until it ends or has more than `most` bytes.
    async fn body(&self, response: &mut Response, most: usize) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while body.len() <= most
            && let Some(piece) = self.in_time(response.chunk()).await?
        {
            body.extend_from_slice(&piece);
        }
        Ok(body)
    }

    /// All the files of this revision.
    pub async fn list(&self) -> Result<Listing, Failure> {
        let repository = ["api", "models"].into_iter().chain(self.id.split('/'));
        let mut page = self.url(repository.chain(["tree", self.revision]));
        page.set_query(Some("recursive=true&expand=false"));
        let mut entries = Vec::new();
        for _ in 0..MOST_PAGES {
            let mut response = self.send(Method::GET, page.clone(), 0).await?;
            check_status(&response)?;
            let body = self.body(&mut response, LARGEST_PAGE).await?;
            entries.extend(serde_json::from_slice::<Vec<TreeEntry>>(&body).map_err(broken)?);
            let mut links = header(&response, "link").unwrap_or_default().split('<');
            let Some((next, _)) = links.find_map(|link| {
                link.split_once('>').filter(|(_, parameters)| parameters.contains("next"))
            }) else {
                return Listing::new(entries)
                    .ok_or(Failure::Transient("the list of files is empty".into()));
            };
            // Only the cursor is taken, because a mirror's link may name the Hub behind the mirror.
            page.set_query(next.split_once('?').map(|(_, query)| query));
        }
        Err(Failure::Transient(format!("the list of files has over {MOST_PAGES} pages")))
    }
}

fn check_status(response: &Response) -> Result<(), Failure> {
    // Such as `"resolvers";r=0;t=55`: no requests remain for the next 55 seconds.
    let limit = |name| {
        header(response, "ratelimit")?
            .split([';', ','])
            .find_map(|part| part.trim().strip_prefix(name))
    };
    let wait = limit("t=").filter(|_| limit("r=") == Some("0")).or(header(response, "retry-after"));
    let wait = wait.and_then(|seconds| seconds.trim().parse().ok()).map(Duration::from_secs);
    match response.status().as_u16() {
        200..=399 => Ok(()),
        _ if header(response, "x-error-code") == Some("GatedRepo") => Err(Failure::Gated),
        401 | 403 => Err(Failure::Forbidden),
        404 if matches!(
            header(response, "x-error-code"),
            Some("RepoNotFound" | "RevisionNotFound")
        ) =>
        {
            Err(Failure::NoSuchRevision)
        }
        429 => Err(Failure::Limited(wait)),
        503 if wait.is_some() => Err(Failure::Limited(wait)),
        _ => Err(Failure::Transient(format!("the server answered {}", response.status()))),
    }
}
