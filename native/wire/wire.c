#include "wire.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are sent as they lie in memory");

void release_message(struct message *message) {
    release_memory(&message->data);
}

void release_payload(struct payload *payload) {
    release_memory(&payload->data);
}

static int read_all(int fd, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got = read(fd, (char *)data + done, size - done);
        if (got == 0)
            errno = ECONNRESET;
        if (got > 0)
            done += got;
        else if (errno != EINTR)
            return -1;
    }
    return 0;
}

int receive_message(int fd, struct message *message, size_t limit) {
    uint8_t header[FRAME_HEADER];
    uint32_t size;
    if (read_all(fd, header, sizeof header) < 0)
        return -1;
    memcpy(&size, header, sizeof size);
    if (size > limit) {
        errno = E2BIG;
        return -1;
    }
    uint8_t *data = message->data;
    if (!data || size > message->size)
        data = realloc(data, (size_t)size + 1);
    if (!data)
        return -1;
    *message = (struct message){.kind = header[4], .data = data, .size = size};
    return read_all(fd, data, size);
}

static const void *take_raw(struct message *message, size_t size) {
    if (message->bad || size > message->size - message->taken) {
        message->bad = true;
        return NULL;
    }
    message->taken += size;
    return message->data + message->taken - size;
}

uint64_t take_number(struct message *message) {
    uint64_t number = 0;
    const void *raw = take_raw(message, sizeof number);
    if (raw)
        memcpy(&number, raw, sizeof number);
    return number;
}

const void *take_bytes(struct message *message, size_t *size) {
    *size = take_number(message);
    const char *data = take_raw(message, *size);
    const char *terminator = take_raw(message, 1);
    if (terminator && *terminator == '\0')
        return data;
    message->bad = true;
    *size = 0;
    return "";
}

const char *take_text(struct message *message) {
    size_t size;
    const char *text = take_bytes(message, &size);
    if (strlen(text) != size)
        message->bad = true;
    return text;
}

size_t take_count(struct message *message) {
    uint64_t count = take_number(message);
    if (count <= (message->size - message->taken) / sizeof(uint64_t))
        return count;
    message->bad = true;
    return 0;
}

void put_raw(struct payload *payload, const void *data, size_t size) {
    if (payload->bad || size == 0)
        return;
    if (size > payload->capacity - payload->size) {
        size_t capacity = 2 * (payload->size + size);
        uint8_t *grown = realloc(payload->data, capacity);
        if (!grown) {
            payload->bad = true;
            return;
        }
        payload->data = grown;
        payload->capacity = capacity;
    }
    memcpy(payload->data + payload->size, data, size);
    payload->size += size;
}

void put_number(struct payload *payload, uint64_t number) {
    put_raw(payload, &number, sizeof number);
}

void put_bytes(struct payload *payload, const void *data, size_t size) {
    put_number(payload, size);
    put_raw(payload, data, size);
    put_raw(payload, "", 1);
}

void put_text(struct payload *payload, const char *text) {
    put_bytes(payload, text, strlen(text));
}

void write_frame_header(uint8_t *header, uint8_t kind, size_t size) {
    uint32_t length = size;
    memcpy(header, &length, sizeof length);
    header[4] = kind;
}

int write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t put = write(fd, (const char *)data + done, size - done);
        if (put >= 0)
            done += put;
        else if (errno != EINTR)
            return -1;
    }
    return 0;
}

int send_frame(int fd, uint8_t kind, const void *data, size_t size) {
    uint8_t header[FRAME_HEADER];
    write_frame_header(header, kind, size);
    struct iovec parts[] = {{header, sizeof header}, {(void *)data, size}};
    ssize_t put = writev(fd, parts, COUNT(parts));
    if (put < 0 && errno != EINTR)
        return -1;
    size_t done = put < 0 ? 0 : put;
    if (done < sizeof header && write_all(fd, header + done, sizeof header - done) < 0)
        return -1;
    done -= LESSER(done, sizeof header);
    return done == size ? 0 : write_all(fd, (const char *)data + done, size - done);
}

int send_payload(int fd, uint8_t kind, const struct payload *payload) {
    if (payload->bad)
        return send_error(fd, ENOMEM, "no memory for the reply");
    return send_frame(fd, kind, payload->data, payload->size);
}

int send_ok(int fd) {
    return send_frame(fd, FRAME_OK, NULL, 0);
}

int send_error(int fd, int code, const char *format, ...) {
    /* On the stack, so that running out of memory can be reported too. */
    struct {
        uint64_t code, size;
        char text[4608];
    } error = {.code = code};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.text, sizeof error.text, format, arguments);
    va_end(arguments);
    error.size = strlen(error.text);
    send_frame(fd, FRAME_ERROR, &error, 2 * sizeof(uint64_t) + error.size + 1);
    return -1;
}
