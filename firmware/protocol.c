#include "protocol.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "board.h"

#define MODEL "AIRSUM-MIRRORS"
#define FIRMWARE_VERSION "1.1"
#define PROTOCOL_VERSION "1"
#define MAX_LINE_LENGTH 32

static struct identity identity;
static uint16_t mask;
static uint16_t mark; /* A token from the host. A reset clears it, which reveals a reset whose !BOOT was lost. */

/* The line so far, in upper case. Its CRC grows as bytes arrive, which leaves little to do before the latch. */
static struct {
    char text[MAX_LINE_LENGTH + 1];
    uint8_t length;
    char *checksum; /* The digits after the first '~'. */
    uint16_t crc;
    const char *error;
} line;

static struct {
    const char *tag; /* "@07 ", in the reply to a checked command. */
    uint16_t crc;
} reply;

/* CRC-16/XMODEM, a byte at a time. */
static uint16_t crc_update(uint16_t crc, uint8_t byte)
{
    uint8_t x = (uint8_t)(crc >> 8) ^ byte;
    x ^= x >> 4;
    return (uint16_t)(crc << 8) ^ (uint16_t)((uint16_t)x << 12) ^ (uint16_t)((uint16_t)x << 5) ^ x;
}

static uint16_t identity_crc(void)
{
    uint16_t crc = 0xFFFF;
    for (uint8_t i = 0; i < offsetof(struct identity, crc); i++)
        crc = crc_update(crc, ((const uint8_t *)&identity)[i]);
    return crc;
}

/* Replies */

static void put(char byte)
{
    reply.crc = crc_update(reply.crc, (uint8_t)byte);
    board_send(byte);
}

static void put_text(const char *text)
{
    while (*text)
        put(*text++);
}

static void put_word(uint16_t word)
{
    for (uint8_t i = 0; i < 4; i++, word = (uint16_t)(word << 4))
        put("0123456789ABCDEF"[word >> 12]);
}

static void begin_reply(const char *status)
{
    for (uint8_t i = 0; reply.tag && i < 4; i++)
        put(reply.tag[i]);
    put_text(status);
}

static void end_reply(void)
{
    uint16_t crc = reply.crc;
    if (reply.tag) {
        put('~');
        put_word(crc);
    }
    put('\n');
}

static void reply_word(uint16_t word)
{
    begin_reply("OK ");
    put_word(word);
}

static void reply_identity(void)
{
    begin_reply("OK " MODEL ",");
    put_text(identity.id);
    put_text("," FIRMWARE_VERSION "," PROTOCOL_VERSION ",");
    if (identity.mirror_count >= 10)
        put('1');
    put((char)('0' + identity.mirror_count % 10));
}

/* Parsing */

static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_letter(char c) { return c >= 'A' && c <= 'Z'; }
static bool is_hex(char c) { return is_digit(c) || (c >= 'A' && c <= 'F'); }

/* Exactly four digits and nothing after them: a mask that lost a digit must not parse as another mask. */
static bool parse_word(const char *text, uint16_t *word)
{
    uint16_t value = 0;
    for (uint8_t i = 0; i < 4; i++, text++) {
        if (!is_hex(*text))
            return false;
        value = (uint16_t)(value << 4) | (uint8_t)(is_digit(*text) ? *text - '0' : *text - 'A' + 10);
    }
    *word = value;
    return *text == '\0';
}

/* What follows `prefix` in `text`, or NULL. */
static const char *after(const char *text, const char *prefix)
{
    while (*prefix)
        if (*text++ != *prefix++)
            return NULL;
    return text;
}

static bool fits(uint16_t bits, uint8_t mirror_count) { return bits >> (mirror_count - 1) <= 1; }

/* Commands. Each begins its reply and returns NULL, or changes nothing and returns an error name. */

static const char *set(uint16_t wanted)
{
    if (!fits(wanted, identity.mirror_count))
        return "RANGE";
    board_latch(mask = wanted); /* Before replying: the host starts measuring as soon as it reads OK. */
    reply_word(mask);
    return NULL;
}

static const char *configure(const char *text)
{
    uint8_t count = 0;
    for (uint8_t i = 0; i < 2 && is_digit(*text); i++)
        count = (uint8_t)(10 * count + *text++ - '0');
    if (*text++ != ' ' || !is_letter(*text) || strlen(text) > MAX_ID_LENGTH)
        return "VALUE";
    for (const char *c = text; *c; c++)
        if (!is_letter(*c) && !is_digit(*c))
            return "VALUE";
    if (count < 1 || count > MAX_MIRRORS || !fits(mask, count))
        return "RANGE";
    memset(&identity, 0, sizeof identity);
    identity.mirror_count = count;
    strcpy(identity.id, text);
    identity.crc = identity_crc();
    board_store(&identity);
    reply_identity();
    return NULL;
}

static const char *obey(const char *command)
{
    const char *argument;
    uint16_t word;
    if ((argument = after(command, "SET ")))
        return parse_word(argument, &word) ? set(word) : "VALUE";
    if ((argument = after(command, "CONF ")))
        return configure(argument);
    if (!strcmp(command, "*RST"))
        return set(0);
    if ((argument = after(command, "MARK "))) {
        if (!parse_word(argument, &word))
            return "VALUE";
        reply_word(mark = word);
    } else if (!strcmp(command, "MARK?")) {
        reply_word(mark);
        put(' ');
        put_word(mask);
    } else if (!strcmp(command, "STAT?")) {
        reply_word(mask);
    } else if (!strcmp(command, "*IDN?")) {
        reply_identity();
    } else {
        return "COMMAND";
    }
    return NULL;
}

/* Checks the sequence number and the checksum, if the line has either, and executes the command between them. */
static const char *obey_line(void)
{
    char *text = line.text;
    uint16_t crc;
    if (line.error)
        return line.error;
    while (line.length && text[line.length - 1] == ' ')
        line.length--;
    text[line.length] = '\0';
    if (text[0] != '@' && !line.checksum)
        return obey(text);
    if (text[0] != '@' || !line.checksum || !parse_word(line.checksum, &crc) || crc != line.crc)
        return "CRC";
    if (!is_hex(text[1]) || !is_hex(text[2]) || text[3] != ' ')
        return "SEQUENCE";
    line.checksum[-1] = '\0';
    reply.tag = text;
    return obey(text + 4);
}

static void begin_line(void)
{
    line.length = 0;
    line.checksum = NULL;
    line.crc = 0;
    line.error = NULL;
}

static void end_line(void)
{
    memset(&reply, 0, sizeof reply);
    const char *error = obey_line();
    if (error) {
        begin_reply("ERR ");
        put_text(error);
    }
    end_reply();
    begin_line();
}

void protocol_receive(uint8_t byte)
{
    if (byte == '\r' || byte == '\n') {
        if (line.length || line.error)
            end_line();
        return;
    }
    if (byte == '@')
        begin_line(); /* Discards earlier input, such as a partial command. */
    if (byte < ' ' || byte > '~') {
        line.error = "BYTE";
    } else if (line.length == MAX_LINE_LENGTH) {
        line.error = "LENGTH";
    } else {
        line.text[line.length++] = (char)(byte >= 'a' && byte <= 'z' ? byte - 'a' + 'A' : byte);
        if (byte == '~' && !line.checksum)
            line.checksum = line.text + line.length;
        if (!line.checksum)
            line.crc = crc_update(line.crc, byte);
    }
}

void protocol_start(void)
{
    board_latch(mask = 0);
    mark = 0;
    begin_line();
    board_load(&identity);
    if (identity.crc != identity_crc() || identity.mirror_count < 1 || identity.mirror_count > MAX_MIRRORS) {
        identity.mirror_count = MAX_MIRRORS; /* A new chip, another program's data, or an interrupted write. */
        strcpy(identity.id, "NONE");
    }
    identity.id[MAX_ID_LENGTH] = '\0';
    put_text("!BOOT\n");
}
