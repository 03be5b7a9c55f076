//! Redis, behind a circuit breaker.
//!
//! One failure, or a second of slow answers, opens the breaker. From then on requests do not wait for
//! Redis at all: only a background probe does, and it closes the breaker again.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use prometheus::IntGauge;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError};
use tokio::sync::watch;
use vllm_inferencer::{InferenceError, Result};

/// Every key starts with this.
const PREFIX: &str = "vllm_inferencer";

const ANSWER_WITHIN: Duration = Duration::from_millis(250);
/// A reply that takes longer is slow. One request may wait for six replies in a row.
const SLOW: Duration = Duration::from_millis(50);
const SLOW_FOR: Duration = Duration::from_secs(1);
const CONNECT_WITHIN: Duration = Duration::from_secs(2);
const PROBE_EVERY: Duration = Duration::from_secs(1);

enum Breaker {
    Untried,
    Closed(MultiplexedConnection),
    /// With the reason.
    Open(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum NoAnswer {
    /// The breaker was open, so the command was not sent.
    NotAsked,
    Failed,
}

#[derive(Clone)]
pub struct RedisClient {
    breaker: watch::Sender<Breaker>,
    /// The start of the current run of slow replies.
    slow_since: Arc<Mutex<Option<Instant>>>,
    /// 1 while the breaker is open.
    down: IntGauge,
}

impl RedisClient {
    /// Connects in the background. No error quotes the URL, which may hold a password.
    pub fn open(url: &str, down: IntGauge) -> Result<Self> {
        let client = Client::open(url.trim()).map_err(|_| {
            let message = "--redis-url (or INFERENCER_REDIS_URL) must be like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS, with any /, # or ? in the password percent-encoded";
            InferenceError::invalid("redis_url", message)
        })?;
        let breaker = watch::Sender::new(Breaker::Untried);
        let this = Self { breaker, slow_since: Arc::default(), down };
        let keeper = this.clone();
        // A separate runtime, so that a stuck DNS look-up cannot take the threads that encode Prompts.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.max_blocking_threads(2).enable_all();
        thread::Builder::new().name("redis".into()).spawn(move || match runtime.build() {
            Ok(runtime) => runtime.block_on(keeper.keep_connected(&client)),
            Err(error) => keeper.trip(&error),
        })?;
        Ok(this)
    }

    /// Waits until the first connection attempt has succeeded or failed.
    pub async fn tried(&self) {
        let is_tried = |breaker: &Breaker| !matches!(breaker, Breaker::Untried);
        let _ = self.breaker.subscribe().wait_for(is_tried).await;
    }

    /// Waits until the breaker is closed.
    pub async fn recovered(&self) {
        let is_closed = |breaker: &Breaker| matches!(breaker, Breaker::Closed(_));
        let _ = self.breaker.subscribe().wait_for(is_closed).await;
    }

    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, NoAnswer> {
        let mut connection = match &*self.breaker.borrow() {
            Breaker::Closed(connection) => connection.clone(),
            _ => return Err(NoAnswer::NotAsked),
        };
        let asked = Instant::now();
        let outcome = answer(command, &mut connection).await;
        match &outcome {
            Ok(_) if self.stays_slow(asked) => self.trip(&too_slow()),
            Ok(_) => {}
            Err(error) => self.trip(error),
        }
        outcome.map_err(|_| NoAnswer::Failed)
    }

    /// Records the latency of a command sent at `asked`. True once replies have been slow for [`SLOW_FOR`].
    fn stays_slow(&self, asked: Instant) -> bool {
        let mut since = self.slow_since.lock().unwrap_or_else(PoisonError::into_inner);
        *since = (asked.elapsed() > SLOW).then(|| since.unwrap_or(asked));
        since.is_some_and(|since| since.elapsed() > SLOW_FOR)
    }

    fn trip(&self, error: &dyn std::error::Error) {
        self.down.set(1);
        let reason = error.to_string();
        let before = self.breaker.send_replace(Breaker::Open(reason.clone()));
        if !matches!(before, Breaker::Open(known) if known == reason) {
            tracing::warn!(
                "Redis is down or slow ({reason}): this replica uses local limits and a local cache until Redis is back"
            );
        }
    }

    async fn keep_connected(&self, client: &Client) {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_WITHIN));
        // The probe writes, because a read-only server still answers PING. A full server still allows DEL.
        let probe = script("redis.call('DEL', KEYS[1])", &["probe"]);
        let connect = async || {
            let mut connection =
                client.get_multiplexed_async_connection_with_config(&config).await?;
            // The best of three, so that one hiccup does not cost a second without Redis.
            for _ in 0..3 {
                let asked = Instant::now();
                answer::<()>(&probe, &mut connection).await?;
                if asked.elapsed() <= SLOW {
                    self.stays_slow(asked);
                    return Ok(connection);
                }
            }
            Err(RedisError::from(too_slow()))
        };
        loop {
            if self.ask::<()>(&probe).await.is_err() {
                match connect().await {
                    Ok(connection) => {
                        self.breaker.send_replace(Breaker::Closed(connection));
                        self.down.set(0);
                        tracing::info!("connected to Redis");
                    }
                    Err(error) => self.trip(&error),
                }
            }
            tokio::time::sleep(PROBE_EVERY).await;
        }
    }
}

fn too_slow() -> io::Error {
    io::Error::other(format!("it keeps taking over {} ms", SLOW.as_millis()))
}

/// The time limit covers the wait for room in the connection's queue too.
async fn answer<T: FromRedisValue>(
    command: &Cmd,
    connection: &mut MultiplexedConnection,
) -> Result<T, RedisError> {
    let late = |_| Err(io::Error::from(io::ErrorKind::TimedOut).into());
    tokio::time::timeout(ANSWER_WITHIN, command.query_async(connection)).await.unwrap_or_else(late)
}

/// An EVAL of the Lua `body` on `keys`, with `now` set to Redis's time in ms. The caller adds ARGV.
pub fn script(body: &str, keys: &[&str]) -> Cmd {
    const NOW: &str =
        "local time = redis.call('TIME') local now = time[1] * 1000 + math.floor(time[2] / 1000)";
    let mut command = redis::cmd("EVAL");
    command.arg(format!("{NOW}\n{body}")).arg(keys.len());
    keys.iter().for_each(|key| _ = command.arg(format!("{PREFIX}:{key}")));
    command
}
