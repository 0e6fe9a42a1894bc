/* Feeds the firmware's parser mutated commands on the host, and aborts if it misbehaves.
 *
 *     fuzz SEED LINES
 *
 * Beside the sanitizers' checks: every line gets one reply; a checked reply has the right CRC; and a line latches, before
 * its reply, exactly when it contains a valid mask. The CRC and the line parser here are independent of the
 * firmware's.
 */
#include <assert.h>
#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "board.h"
#include "protocol.h"

enum { MAX_LINE = 32, CAPACITY = 400, NO_MASK = -1 };

static struct identity eeprom;
static char reply[64], heard[MAX_LINE + 1];
static size_t reply_length, heard_length;
static long latched, latches, refusals;
static int mirror_count;

void board_latch(uint16_t mask)
{
    assert(latched == NO_MASK && reply_length == 0);
    latched = mask;
}

void board_send(char byte)
{
    assert(reply_length < sizeof reply - 1 && (byte == '\n' || isprint((unsigned char)byte)));
    reply[reply_length++] = byte;
    reply[reply_length] = '\0';
}

void board_load(struct identity *identity) { *identity = eeprom; }
void board_store(const struct identity *identity) { eeprom = *identity; }

static unsigned crc16(const char *text, size_t length)
{
    unsigned crc = 0;
    for (size_t i = 0; i < 8 * length; i++) {
        bool feedback = (crc >> 15 ^ (unsigned char)text[i / 8] >> (7 - i % 8)) & 1;
        crc = (crc << 1 & 0xFFFF) ^ (feedback ? 0x1021 : 0);
    }
    return crc;
}

static bool is_framed(const char *text, size_t length)
{
    char ending[8];
    if (length < 9 || text[0] != '@' || !isxdigit(text[1]) || !isxdigit(text[2]) || text[3] != ' ')
        return false;
    sprintf(ending, "~%04X", crc16(text, length - 5));
    return !strncasecmp(text + length - 5, ending, 5);
}

static long mask_asked_for(char *text, size_t length)
{
    if (length > MAX_LINE)
        return NO_MASK;
    while (length && text[length - 1] == ' ')
        length--;
    if (is_framed(text, length))
        text += 4, length -= 9;
    text[length] = '\0';
    if (length == 4 && !strcasecmp(text, "*RST"))
        return 0;
    if (length != 8 || strncasecmp(text, "SET ", 4) || strspn(text + 4, "0123456789ABCDEFabcdef") != 4)
        return NO_MASK;
    long mask = strtol(text + 4, NULL, 16);
    return mask >> mirror_count ? NO_MASK : mask;
}

static void feed(uint8_t byte)
{
    bool is_ending = byte == '\r' || byte == '\n';
    latched = NO_MASK;
    reply_length = 0;
    protocol_receive(byte);
    if (!is_ending || !heard_length) {
        assert(latched == NO_MASK && reply_length == 0);
        if (byte == '@')
            heard_length = 0;
        if (!is_ending && heard_length++ < MAX_LINE)
            heard[heard_length - 1] = (char)byte;
        return;
    }
    assert(reply_length && strchr(reply, '\n') == reply + reply_length - 1);
    assert(reply[0] != '@' || (is_framed(reply, reply_length - 1) && !strncasecmp(reply, heard, 4)));
    const char *status = reply + (reply[0] == '@' ? 4 : 0);
    bool refused = !strncmp(status, "ERR ", 4);
    assert(refused ? latched == NO_MASK : !strncmp(status, "OK ", 3));
    assert(latched == mask_asked_for(heard, heard_length));
    if (strchr(status, ','))
        mirror_count = atoi(strrchr(status, ',') + 1);
    assert(mirror_count >= 1 && mirror_count <= MAX_MIRRORS);
    latches += latched != NO_MASK;
    refusals += refused;
    heard_length = 0;
}

static void restart(void)
{
    latched = NO_MASK;
    reply_length = heard_length = 0;
    protocol_start();
    assert(latched == 0 && !strcmp(reply, "!BOOT\n"));
    for (const char *c = "*IDN?\n"; *c; c++)
        feed((uint8_t)*c);
}

static size_t below(size_t limit) { return (size_t)random() % limit; }

static char any_byte(void)
{
    static const char telling[] = "@~ \r\n*?0123456789ABCDEFafgz\xFF";
    return below(4) ? telling[below(sizeof telling)] : (char)below(256);
}

static size_t mutate(char *text, size_t length)
{
    while (below(3) == 0 && length && length < CAPACITY / 2) {
        size_t at = below(length), span = 1 + below(length - at);
        switch (below(6)) {
        case 0: text[at] ^= (char)(1 << below(8)); break;
        case 1: text[at] = any_byte(); break;
        case 2: memmove(text + at + 1, text + at, length++ - at), text[at] = any_byte(); break;
        case 3: memmove(text + at, text + at + 1, --length - at); break;
        case 4: memmove(text + at, text + at + span, length - at - span), length -= span; break;
        default: memmove(text + at + span, text + at, length - at), length += span;
        }
    }
    return length;
}

static size_t any_command(char *text)
{
    static const char *const plain[] = {"*IDN?", "*rst", "STAT?", "MARK?", "AT+GCAP", "SET 0001  "};
    unsigned word = (unsigned)below(1u << below(17));
    switch (below(6)) {
    case 0: return (size_t)sprintf(text, "%s", plain[below(sizeof plain / sizeof *plain)]);
    case 1: return (size_t)sprintf(text, "MARK %04X", word);
    case 2: return (size_t)sprintf(text, "CONF %zu %.*s", below(20), (int)below(11), "Bench42abc");
    default: return (size_t)sprintf(text, below(2) ? "SET %04X" : "set %04x", word);
    }
}

/* Mutated once before the checksum, to reach the code behind the CRC check, and once after. */
static size_t any_line(char *text)
{
    bool checked = below(3);
    size_t length = checked ? (size_t)sprintf(text, "@%02zX ", below(256)) : 0;
    length = mutate(text, length + any_command(text + length));
    if (checked)
        length += (size_t)sprintf(text + length, "~%04X", crc16(text, length));
    text[length++] = below(2) ? '\n' : '\r';
    return mutate(text, length);
}

int main(int argc, char **argv)
{
    assert(argc == 3);
    srandom((unsigned)atoi(argv[1]));
    restart();
    for (long lines = atol(argv[2]); lines > 0; lines--) {
        char text[CAPACITY + 16];
        size_t length = any_line(text);
        for (size_t i = 0; i < length; i++)
            feed((uint8_t)text[i]);
        if (below(500) == 0) {
            if (below(2))
                ((char *)&eeprom)[below(sizeof eeprom)] = any_byte();
            restart();
        }
    }
    printf("%ld latched, %ld refused\n", latches, refusals);
}
