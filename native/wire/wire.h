/* The framing that envd and blockd both speak. docs/formats.md describes it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "scope.h"

enum { FRAME_HEADER = 5 };

/* Kinds below 16 mean the same to both programs. */
enum { FRAME_OK = 0, FRAME_ERROR = 1 };

/* A received frame. Taking a field that is absent or malformed sets `bad`. */
struct message {
    uint8_t kind;
    uint8_t *data;
    size_t size, taken;
    bool bad;
};

/* A payload being built. Running out of memory sets `bad`. */
struct payload {
    uint8_t *data;
    size_t size, capacity;
    bool bad;
};

void release_message(struct message *message);
void release_payload(struct payload *payload);
#define scoped_message scoped(release_message) struct message
#define scoped_payload scoped(release_payload) struct payload

int receive_message(int fd, struct message *message, size_t limit);
uint64_t take_number(struct message *message);
const void *take_bytes(struct message *message, size_t *size);
const char *take_text(struct message *message);
/* The length of a list, checked against what the message has room for. */
size_t take_count(struct message *message);

void put_raw(struct payload *payload, const void *data, size_t size);
void put_number(struct payload *payload, uint64_t number);
void put_bytes(struct payload *payload, const void *data, size_t size);
void put_text(struct payload *payload, const char *text);

void write_frame_header(uint8_t *header, uint8_t kind, size_t size);
int write_all(int fd, const void *data, size_t size);
int send_frame(int fd, uint8_t kind, const void *data, size_t size);
int send_payload(int fd, uint8_t kind, const struct payload *payload);
int send_ok(int fd);
/* Always returns -1, so that a handler can `return send_error(...)`. */
__attribute__((format(printf, 3, 4))) int send_error(int fd, int code, const char *format, ...);
