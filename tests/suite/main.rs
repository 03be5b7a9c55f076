//! The integration tests beyond the three that were specified, in one binary so that it links once.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod adapters;
mod bounds;
mod chat;
mod choice;
mod classifying;
mod cli;
mod decisions;
mod dialects;
mod encoders;
mod fields;
mod first_run;
mod flags;
mod gguf;
mod hub;
mod input;
mod job_data;
mod job_failures;
mod jobs;
mod labelling;
mod lifecycle;
mod model;
mod openai;
mod operations;
mod quality;
mod registry;
mod release;
mod released_jobs;
mod response_store;
mod resuming;
mod retrieval;
mod sampling;
mod schemas;
mod serving;
mod shards;
mod sharing;
mod speed;
mod structured;
mod tools;
mod whole_files;
